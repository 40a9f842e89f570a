"""Device names and network rates as people write them, and the probe."""

import dataclasses
import sys
import types

import pytest

from accelerator_connector import ConfigurationError, Machine, resolve
from accelerator_connector.selection import probe
from accelerator_connector.selection.machine import machine_from_text
from accelerator_connector.selection.speed.devices import DEVICES, find_device
from tests.processes import python
from tests.selection.test_machine import NVML

NAMES = {
    "A100 SXM 80GB": ["NVIDIA A100-SXM4-80GB", "a100", "A100_80G", "DGX A100", "a100-80gb"],
    "A100 SXM 40GB": ["A100-SXM4-40GB", "A100 (40 GB)", "a100 40GiB"],
    "A100 PCIe 80GB": ["NVIDIA A100 80GB PCIe", "A100 PCI-E"],
    "A100 PCIe 40GB": ["NVIDIA A100-PCIE-40GB"],
    "H100 SXM 80GB": ["NVIDIA H100 80GB HBM3", "h100", "H100 SXM5", "h100sxm", "NVIDIA H100 Tensor Core GPU"],
    "H100 PCIe 80GB": ["h100 pcie", "NVIDIA H100 PCIe"],
    "H100 NVL 94GB": ["NVIDIA H100 NVL"],
    "V100 SXM 16GB": ["Tesla V100-SXM2-16GB"],
    "V100 SXM 32GB": ["Tesla V100-SXM2-32GB", "V100"],
    "A10G 24GB": ["NVIDIA A10G"],
    "A10 24GB": ["NVIDIA A10"],
    "L4 24GB": ["NVIDIA L4", "l4 pcie"],
    "L40S 48GB": ["l40s"],
    "A6000 48GB": ["NVIDIA RTX A6000"],
    "RTX 4090 24GB": ["NVIDIA GeForce RTX 4090", "rtx4090", "4090"],
    "MI300X 192GB": ["AMD Instinct MI300X"],
    "None": ["NVIDIA GH200 480GB", "RTX 4090 Laptop GPU", "A100-SXM4-40GB MIG 1g.5gb", "RTX A1000", "H100 and A100"],
}
RATES = {
    50e9: ["400 Gb/s", "400Gbps", "50GB/s", "50 GBps", "400gbit/s", "400G", "400GbE", "2x200Gb/s", "2xHDR", 50e9],
    400e9: ["8x400Gbps", "8 \N{MULTIPLICATION SIGN} 400 Gb/s", "3.2Tbps", "3,200 Gbps", "400Gbps x 8", "3200 Gbps EFA"],
    100e9: ["4x NDR200", "2x400Gb/s NDR InfiniBand", "100 Gbytes/sec"],
    2**30: ["1GiB/s"],
    125e6: ["1000 Mbps", "1 GbE"],
}


@pytest.mark.parametrize("row", NAMES)
def test_names_find_their_row_and_no_other(row):
    assert {name: str(find_device(name)) for name in NAMES[row]} == dict.fromkeys(NAMES[row], row)


def test_every_row_has_a_name_and_memory_chooses_among_variants():
    assert [find_device(str(device)) for device in DEVICES] == list(DEVICES)
    assert find_device("A100", 40 * 2**30).memory == 1555
    assert find_device("A100 80GB", 40 * 2**30).memory == 2039


@pytest.mark.parametrize("rate", RATES)
def test_a_network_is_read_in_bytes_a_second(rate):
    assert {text: Machine(network=text).network for text in RATES[rate]} == dict.fromkeys(RATES[rate], rate)


@pytest.mark.parametrize("text", [400, "400", "fast", "", "0Gbps", "-1Gbps", "400GBPS", True, float("nan"), "ib"])
def test_an_unclear_network_is_refused(text):
    with pytest.raises(ConfigurationError, match=r"network=.*\nFix: .*8x400Gbps"):
        Machine(network=text)


def test_the_command_line_takes_both():
    machine = machine_from_text("cuda=8, device=NVIDIA A100-SXM4-80GB ,network=1,600 Gb/s")
    assert machine == Machine(8, device_name="NVIDIA A100-SXM4-80GB", network="200GB/s") == dataclasses.replace(machine)
    assert str(machine) == "8 x cuda (NVIDIA A100-SXM4-80GB), 1,600 Gb/s network"
    for text in ("device", "device_name=", "network"):
        with pytest.raises(ConfigurationError, match="=''"):
            machine_from_text(text)


def test_nvml_names_the_visible_gpus(tmp_path):
    (tmp_path / "pynvml.py").write_text(f"{NVML}def nvmlDeviceGetName(gpu): return ['T4', 'L4', 'L4'][gpu]")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch" / "version.py").write_text("cuda = '12.8'")
    code = """
from accelerator_connector import estimate_speed, resolve
for listed in ("1,2", "0,1", "MIG-1"):
    print(resolve(env={"CUDA_VISIBLE_DEVICES": listed}).machine.device_name)
import pynvml, types
pynvml.nvmlDeviceGetMemoryInfo = lambda gpu: types.SimpleNamespace(total=24e9)
print(estimate_speed("1B", machine=None, sequence_length=8, batch_size=1).notes[0])
"""
    lines = python("-c", code, env={"CUDA_VISIBLE_DEVICES": "2"}).stdout.splitlines()
    assert lines == ["L4", "T4 and L4", "None", "The figures for 'L4' are those of the L4 24GB."]


@pytest.mark.parametrize(("started", "name"), [(True, "AMD Instinct MI300X"), (False, None)])
def test_torch_is_asked_for_the_name_only_once_cuda_has_started(monkeypatch, started, name):
    cuda = types.SimpleNamespace(
        device_count=lambda: 2, is_initialized=lambda: started, get_device_name=lambda index: "AMD Instinct MI300X"
    )
    backends = types.SimpleNamespace(mps=types.SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda, backends=backends))
    monkeypatch.setattr(probe, "_gpu_names", dict)
    assert resolve(env={}).machine.device_name == name
