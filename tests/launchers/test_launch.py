"""`launch`, and the spawn and fork launchers: what the ranks get, and what comes back."""

import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from accelerator_connector import ConfigurationError, launch, rank_zero_only, resolve
from accelerator_connector.errors import CheckpointError, RankError
from accelerator_connector.launchers import start
from accelerator_connector.launchers.process import variables
from accelerator_connector.launchers.process.state import this_process
from tests.helpers import quiet_trainer
from tests.launchers.support import die, explode, forks, join_group, last_lines, run, sum_of_ranks, total
from tests.ports import free_port
from tests.processes import HANG_SECONDS, python


def rank():
    return int(os.environ["RANK"])


def test_ranks_see_torchruns_variables_and_a_plain_group_works():
    def work(scale):
        dist.init_process_group("gloo")
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")
        return [os.environ[name] for name in names], total(scale * rank()), rank_zero_only(lambda: "once")()

    before = dict(os.environ)
    assert launch(work, 10, devices="3") == [
        ([str(r), str(r), "3", "3", "0", "127.0.0.1"], 30, None if r else "once") for r in range(3)
    ]
    assert dict(os.environ) == before


@pytest.mark.parametrize("group_first", [False, True])
def test_a_plan_made_inside_attaches_before_or_after_the_users_group(group_first):
    def work():
        if group_first:
            dist.init_process_group("gloo")
        plan = resolve(strategy="ddp_spawn", devices=5)
        job = start.join(plan)
        job.named_barrier("here")
        if not group_first:
            dist.init_process_group("gloo")
        return plan.launcher, plan.world_size, total(1), start.join(plan).store is job.store

    assert launch(work, devices=2) == [("external", 2, 2, True)] * 2


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_each_rank_returns_its_result_and_can_run_loader_workers(strategy):
    def work(job):
        return sum_of_ranks(job), sum(int(batch) for batch in DataLoader(range(5), num_workers=1)), rank_zero_only.rank

    assert run(work, strategy) == [((0, 3), 10, 0), ((1, 3), 10, 1)]


def test_a_single_node_listens_on_loopback_only():
    def work(job):
        join_group(job)
        job.named_barrier("all sockets are open")
        mine = [psutil.Process(), psutil.Process().parent()]
        addresses = {c.laddr.ip for process in mine for c in process.net_connections("inet")}
        job.named_barrier("all have looked")
        return addresses, os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]

    for addresses, gloo, nccl in run(work, "ddp_spawn"):
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        assert gloo == nccl and gloo.startswith("lo")


def test_local_classes_travel_and_the_callers_tensors_stay_its_own():
    class Cell(torch.nn.Linear):
        pass

    model = Cell(2, 2)
    weight = model.weight.detach().clone()

    def work(model):
        model.weight.data += 1 + rank()
        return model, torch.ones(20_000_000, dtype=torch.uint8)

    results = launch(work, model, devices=2)
    assert torch.equal(model.weight, weight) and not model.weight.is_shared()
    for number, (changed, big) in enumerate(results):
        assert type(changed) is Cell and torch.equal(changed.weight, weight + (1 + number))
        assert len(big) == 20_000_000


def test_each_launch_takes_the_callers_present_state(monkeypatch, tmp_path, capfd):
    def look():
        import made_just_now

        print("from the rank")
        return made_just_now.value, os.getcwd(), os.environ.get("COLOUR"), sys.argv

    monkeypatch.setenv("COLOUR", "red")
    assert launch(lambda: os.environ["COLOUR"], devices=1) == ["red"]
    monkeypatch.delenv("COLOUR")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "made_just_now.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path / "lib")
    assert launch(look, devices=1) == [(7, str(tmp_path / "lib"), None, sys.argv)]
    assert "from the rank" in capfd.readouterr().out


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_random_states_and_torch_settings_carry_over(strategy):
    def look(_=None):
        settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
        switches = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
        return random.random(), numpy.random.rand(), torch.rand(1).item(), settings, switches

    def caller():
        torch.set_default_dtype(torch.float64)
        torch._C._set_deterministic_algorithms(True)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        look()
        assert run(look, strategy) == [look()] * 2

    [(status, output)] = forks(caller, [{}])
    assert status == 0, output


def test_an_exception_names_its_rank_and_keeps_its_traceback():
    def work():
        dist.init_process_group("gloo")
        explode() if rank() == 1 else dist.barrier()

    with pytest.raises(RankError) as caught:
        launch(work, devices=3)
    assert last_lines(str(caught.value), 1) == "rank 1 failed with ValueError: the loss is on fire"
    assert "in explode" in str(caught.value)


def test_a_loader_workers_exception_is_named_by_its_own_message():
    with pytest.raises(RankError) as caught:
        launch(lambda: list(DataLoader(range(2), num_workers=1, collate_fn=lambda _: explode())), devices=1)
    words = "rank 0 failed with ValueError: the loss is on fire (in DataLoader worker process 0)"
    assert last_lines(str(caught.value), 1) == words


@pytest.mark.parametrize(
    ("fault", "words"),
    [(die, "was killed by SIGKILL"), (lambda: sys.exit(3), "exited with status 3"), (lambda: os._exit(0), "came to")],
)
def test_a_rank_that_goes_without_a_result_is_named(fault, words):
    with pytest.raises(RankError, match=f"rank 1 {words}"):
        launch(lambda: fault() if rank() == 1 else None, devices=2)


def test_a_refusal_in_a_rank_keeps_its_type_and_fix():
    def work():
        raise CheckpointError("It is damaged.", "Use another.", {"devices": 1})

    with pytest.raises(CheckpointError) as caught:
        launch(work, devices=2)
    assert (caught.value.fix, caught.value.changes) == ("Use another.", {"devices": 1})


def test_what_cannot_be_pickled_is_refused_in_either_direction():
    with pytest.raises(ConfigurationError, match=r"What was given cannot be sent.*lock"):
        launch(print, threading.Lock(), devices=1)
    with pytest.raises(ConfigurationError, match=r"The result cannot be sent.*lock"):
        launch(lambda: threading.Lock(), devices=1)


def test_a_rank_cannot_launch():
    with pytest.raises(ConfigurationError, match="already a rank"):
        launch(lambda: launch(print, devices=1), devices=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"devices": 0}, "devices=0"),
        ({"devices": 2, "node_rank": 1}, "node_rank=1"),
        ({"devices": 2, "num_nodes": 2, "node_rank": -1}, "node_rank=-1"),
        ({"devices": 2, "num_nodes": 2, "node_rank": 1}, "address of node 0"),
        ({"devices": 2, "main_port": "http"}, "main_port='http'"),
        ({"devices": 2, "main_port": 70000}, "main_port=70000"),
        ({"devices": 2, "main_address": "localhost:1234"}, "the port goes in main_port"),
    ],
)
def test_a_bad_layout_is_refused(arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        launch(print, **arguments)


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigurationError, match=f"port {port} is already in use"):
            launch(print, devices=2, main_port=port)


def on_two_nodes(work, devices=(2, 2), times=1):
    port = free_port()

    def node(number):
        try:
            layout = {"num_nodes": 2, "node_rank": number, "main_address": "127.0.0.1", "main_port": port}
            results[number] = [launch(work, devices=devices[number], **layout) for _ in range(times)]
        except Exception as error:
            results[number] = error

    results = [None, None]
    launch(print, devices=1)  # The server then belongs to the main thread.
    threads = [threading.Thread(target=node, args=(number,), daemon=True) for number in (1, 0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(HANG_SECONDS)
    return results


def test_two_nodes_make_one_job_and_then_another():
    def work():
        dist.init_process_group("gloo")
        return start.run_ranks(resolve(), sum_of_ranks)[0]

    assert on_two_nodes(work, times=2) == [[[(0, 10), (1, 10)]] * 2, [[(2, 10), (3, 10)]] * 2]


def test_a_failure_on_one_node_ends_the_other():
    for error in on_two_nodes(lambda: explode() if rank() == 3 else time.sleep(600)):
        assert isinstance(error, RankError)
        assert last_lines(str(error), 1) == "rank 3 failed with ValueError: the loss is on fire"


def test_nodes_with_different_device_counts_are_refused():
    for error in on_two_nodes(lambda: time.sleep(600), devices=(2, 1)):
        assert isinstance(error, ConfigurationError)
        assert "node 1 has devices=1, but node 0 has devices=2" in str(error)


def test_a_fork_after_threaded_work_does_not_hang():
    def caller():
        torch.set_num_threads(2)
        square = torch.ones(512, 512)
        assert (square @ square).relu().sum() > 0
        print(run(lambda _: (torch.get_num_threads(), (square @ square).relu()[0, 0].item())))

    assert forks(caller, [{}]) == [(0, "[(1, 512.0), (1, 512.0)]\n")]


def test_a_fork_leaves_the_callers_exit_handlers_and_buffers_alone():
    import atexit

    def goodbye():
        Path("goodbye").touch()

    atexit.register(goodbye)
    with open("log", "w") as log:
        log.write("once")
        run(lambda _: None)
    atexit.unregister(goodbye)
    assert Path("log").read_text() == "once" and not Path("goodbye").exists()


def test_a_pools_worker_can_fork_ranks_which_keep_its_start_method():
    def caller():
        multiprocessing.current_process().daemon = True
        multiprocessing.set_start_method("spawn", force=True)
        print(run(lambda _: multiprocessing.get_start_method()))

    assert forks(caller, [{}]) == [(0, "['spawn', 'spawn']\n")]


def test_the_preloader_has_imported_what_a_rank_needs():
    ours = ("connector", "launchers.start", "strategies.ddp", "training.trainer.trainer", "training.runtime.runtime")
    names = ["torch._dynamo", *(f"accelerator_connector.{name}" for name in ours)]
    assert launch(lambda: [name for name in names if name not in sys.modules], devices=1) == [[]]


def test_a_fork_after_cuda_has_started_is_explained(mocker):
    mocker.patch("torch.cuda.is_initialized", return_value=True)
    mocker.patch("torch.cuda.device_count", return_value=2)
    with pytest.raises(ConfigurationError, match="CUDA has already started") as caught:
        start.run_ranks(resolve(strategy="ddp_fork", accelerator="cuda", devices=2), print)
    assert caught.value.changes == {"strategy": "ddp_spawn"}


def test_gpus_are_ordered_as_nvidia_smi_does_unless_that_is_settled(monkeypatch, mocker):
    plan = resolve()
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert variables.rank_variables(plan)["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert "CUDA_DEVICE_ORDER" not in variables.rank_variables(plan)
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    mocker.patch("torch.cuda.is_initialized", return_value=True)
    assert "CUDA_DEVICE_ORDER" not in variables.rank_variables(plan)


@pytest.mark.parametrize(
    ("chosen", "threads", "expected"),
    [({}, 16, {"OMP_NUM_THREADS": "4"}), ({"OMP_NUM_THREADS": "6"}, 6, {}), ({}, 3, {})],
)
def test_ranks_share_the_cores_unless_the_user_chose(chosen, threads, expected, monkeypatch, mocker):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name)
    mocker.patch.dict(os.environ, chosen)
    mocker.patch.object(variables, "_usable_cpus", return_value=32)
    mocker.patch("os.cpu_count", return_value=32)
    mocker.patch("psutil.cpu_count", return_value=16)
    mocker.patch("torch.get_num_threads", return_value=threads)
    assert variables.thread_variables(resolve(devices=4, accelerator="cpu")) == expected


def test_spawned_ranks_follow_a_thread_variable_that_was_set_after_torch_was_imported():
    code = (
        "import os; del os.environ['OMP_NUM_THREADS'], os.environ['MKL_NUM_THREADS']\n"
        "import torch, accelerator_connector\n"
        "torch.get_num_threads(); os.environ['OMP_NUM_THREADS'] = '1'\n"
        "print(accelerator_connector.launch(lambda: torch.get_num_threads(), devices=2))"
    )
    assert python("-c", code).stdout == "[1, 1]\n"


def test_under_pytest_the_ranks_are_spawned_and_a_bare_join_is_refused():
    plan = quiet_trainer(strategy="ddp", devices=2).plan
    assert plan.launcher == "spawn" and not start.caller_is_rank(plan)
    with pytest.warns(UserWarning, match="test runner"):
        assert start.run_ranks(plan, sum_of_ranks) == [(0, 3), (1, 3)]
    with pytest.raises(ConfigurationError, match=r"(?s)test runner.*launch\("):
        start.join(plan)


@pytest.mark.slow
def test_the_server_is_replaced_when_it_dies_or_its_variables_are_stale(monkeypatch):
    def server():
        return psutil.Process().parent().ppid()

    [first] = launch(server, devices=1)
    assert launch(server, devices=1) == [first]
    os.kill(first, signal.SIGKILL)
    this_process.fork_server.process.wait()
    [second] = launch(server, devices=1)
    monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "1")
    monkeypatch.setenv("TORCH_DISABLE_ADDR2LINE", "1")

    def error():
        with pytest.raises(RuntimeError) as caught:
            torch.ones(2) @ torch.ones(3)
        return str(caught.value)

    assert "Exception raised from" in launch(error, devices=1)[0]
    assert not psutil.pid_exists(second)
