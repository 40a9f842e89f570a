"""The makers' figures for each GPU, and the look-up of a GPU by its name."""

import re
from typing import NamedTuple


class DeviceFigures(NamedTuple):
    """One GPU. Rates are dense, and links are one way."""

    model: str
    form: str
    memory_gb: int
    #: TFLOP/s in half precision with float32 sums, in float32 without TF32, and in float64.
    half: float
    single: float
    double: float
    #: GB/s of its memory, to the node's other GPUs, and to the host.
    memory: float
    link: float
    pcie: float
    #: Gb/s for each GPU, to assume where the network is not given: its maker's own node's, or a cloud's for a card.
    usual_network: float
    has_bfloat16: bool = True
    #: TFLOP/s of the best half-precision product that was measured on this chip. Power limits keep it below the peak.
    measured: float | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.model, self.form, f"{self.memory_gb}GB"]))


#: A name that leaves the form or the memory open means the first row that matches. Cards count without NVLink bridges.
DEVICES = (
    DeviceFigures("V100", "SXM", 32, 125, 15.7, 7.8, 900, 150, 16, 50, has_bfloat16=False),
    DeviceFigures("V100", "SXM", 16, 125, 15.7, 7.8, 900, 150, 16, 50, has_bfloat16=False),
    DeviceFigures("V100", "PCIe", 32, 112, 14, 7, 900, 16, 16, 25, has_bfloat16=False),
    DeviceFigures("V100", "PCIe", 16, 112, 14, 7, 900, 16, 16, 25, has_bfloat16=False),
    DeviceFigures("T4", "", 16, 65, 8.1, 0.25, 300, 16, 16, 25, has_bfloat16=False),
    DeviceFigures("A100", "SXM", 80, 312, 19.5, 19.5, 2039, 300, 32, 200, measured=271),
    DeviceFigures("A100", "SXM", 40, 312, 19.5, 19.5, 1555, 300, 32, 200, measured=271),
    DeviceFigures("A100", "PCIe", 80, 312, 19.5, 19.5, 1935, 32, 32, 25, measured=253),
    DeviceFigures("A100", "PCIe", 40, 312, 19.5, 19.5, 1555, 32, 32, 25, measured=253),
    DeviceFigures("A800", "SXM", 80, 312, 19.5, 19.5, 2039, 200, 32, 200, measured=271),
    DeviceFigures("A10", "", 24, 125, 31.2, 0.5, 600, 32, 32, 25),
    DeviceFigures("A10G", "", 24, 70, 35, 0.5, 600, 32, 32, 25),
    DeviceFigures("A40", "", 48, 149.7, 37.4, 0.6, 696, 32, 32, 25),
    DeviceFigures("A6000", "", 48, 154.8, 38.7, 0.6, 768, 32, 32, 25),
    DeviceFigures("L4", "", 24, 121, 30.3, 0.5, 300, 32, 32, 25),
    DeviceFigures("L40", "", 48, 181, 90.5, 1.4, 864, 32, 32, 25),
    DeviceFigures("L40S", "", 48, 362, 91.6, 1.4, 864, 32, 32, 25),
    DeviceFigures("H100", "SXM", 80, 989, 67, 67, 3350, 450, 64, 400, measured=795),
    DeviceFigures("H100", "PCIe", 80, 756, 51, 51, 2000, 64, 64, 25),
    DeviceFigures("H100", "NVL", 94, 835, 60, 60, 3900, 64, 64, 25),
    DeviceFigures("H800", "SXM", 80, 989, 67, 1, 3350, 200, 64, 400, measured=795),
    DeviceFigures("H200", "SXM", 141, 989, 67, 67, 4800, 450, 64, 400, measured=795),
    DeviceFigures("H200", "NVL", 141, 835, 60, 60, 4800, 64, 64, 25),
    DeviceFigures("B200", "SXM", 180, 2250, 80, 37, 8000, 900, 64, 400, measured=1745),
    DeviceFigures("RTX 3090", "", 24, 71, 35.6, 0.6, 936, 32, 32, 25),
    DeviceFigures("RTX 4090", "", 24, 165, 82.6, 1.3, 1008, 32, 32, 25),
    DeviceFigures("RTX 5090", "", 32, 209.5, 104.8, 1.6, 1792, 64, 64, 25),
    DeviceFigures("MI300X", "", 192, 1307, 163.4, 163.4, 5300, 448, 64, 400, measured=668),
    DeviceFigures("MI325X", "", 256, 1307, 163.4, 163.4, 6000, 448, 64, 400, measured=785),
)
MODELS = tuple(dict.fromkeys(device.model for device in DEVICES))

_MEMORY = re.compile(r"\b([0-9]{2,3}) ?g(?:i?b)?\b")
_FORM = re.compile(r"(sxm|hgx|dgx|pci ?e|nvl(?!ink))[0-9]?\b")
_FORMS = {"sxm": "SXM", "hgx": "SXM", "dgx": "SXM", "pcie": "PCIe", "pci e": "PCIe", "nvl": "NVL"}
_FILLERS = re.compile(r"\b(nvidia|tesla|geforce|amd|instinct|tensor core|gpu|oam|hbm[0-9]?e?|rtx(?![a-z]))| ")


def find_device(name: str, memory: int | None = None) -> DeviceFigures | None:
    """The row for a name such as "NVIDIA A100-SXM4-80GB". The nearest `memory`, in bytes, chooses among variants.

    Every word must be understood: a MIG slice or a laptop's GPU is not the device that it is named after.
    """
    text = " ".join(re.split(r"[\s_()-]+", name.lower()))
    size, form = _MEMORY.search(text), _FORM.search(text)
    model = _FILLERS.sub("", _FORM.sub("", _MEMORY.sub("", text, count=1), count=1))
    rows = [row for row in DEVICES if row.model.lower().removeprefix("rtx ") == model]
    rows = [row for row in rows if not form or (row.form or "PCIe") == _FORMS[form[1]]]
    if not rows:
        return None
    gigabytes = int(size[1]) if size else memory / 1e9 if memory else rows[0].memory_gb
    return min((row for row in rows if row.form == rows[0].form), key=lambda row: abs(row.memory_gb - gigabytes))
