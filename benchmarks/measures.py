"""What is measured beside the peers, and the target for each."""

from dataclasses import dataclass
from functools import partial
from statistics import median

from .commands import HERE, OURS, PYTHON, for_peer, interleaved, output_of, result_of, seconds_of, torchrun
from .ratios import FEWEST_ROUNDS, Ratio

SMALL, GPT = HERE / "jobs" / "small.py", HERE / "jobs" / "gpt.py"
STRATEGIES = ("ddp", "ddp_sharded", "fsdp", "deepspeed_stage_2")
HAND, TRAINER, RUNTIME, RUN, SCRIPT = "by hand", "our Trainer", "our Runtime", "our run", "our python train.py"
_NAMES = {"by_hand": HAND, "trainer": TRAINER, "runtime": RUNTIME}
#: We index a TensorDataset by the batch, which hides our own work. The last of these shows that work.
_STEPS = {
    "A step of the small job, 1 rank": (1, "tensors"),
    "A step of the small job, 2 ranks": (2, "tensors"),
    "A step with a Dataset class of the user's, 1 rank": (1, "samples"),
}
_MEMORY_STEPS = 3
#: On 8 ranks a peer's round is dear, so only the fastest goes on after these.
_ROUNDS_OF_ALL_PEERS = 2


@dataclass(frozen=True)
class Target:
    side: str
    #: The ratio is to the one of these with the lowest median, round by round.
    peers: list[str]
    bound: float
    at_least: bool = False


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target]

    def best_peer(self, target):
        return min(target.peers, key=lambda peer: median(self.samples[peer]))

    def ratio(self, target):
        return Ratio.of(self.samples[target.side], self.samples[self.best_peer(target)])

    def verdict(self, target):
        return self.ratio(target).verdict(target.bound, target.at_least)


def explain(accelerator, repeats):
    sides = {
        "Lightning": partial(seconds_of, *PYTHON, "-c", "import lightning; lightning.Trainer(logger=False)"),
        "Fabric": partial(seconds_of, *PYTHON, "-c", "from lightning.fabric import Fabric; Fabric()"),
        "our explain": partial(seconds_of, *OURS, "explain"),
    }
    interleaved(sides, 1)  # compiles the byte code
    target = Target("our explain", ["Lightning", "Fabric"], 1 / 25)
    yield Measure("Choosing a strategy, whole process", "s", interleaved(sides, repeats), [target])


def startup(accelerator, repeats):
    peers, title = [HAND, "Lightning", "Fabric", "Accelerate"], "One step, launch to exit, {} ranks"
    if _device_count(accelerator) >= 2:
        targets = [Target(RUN, peers, 0.6), Target(SCRIPT, ["Lightning", "Fabric"], 0.85)]
        yield Measure(title.format(2), "s", interleaved(_starts(2, accelerator), repeats), targets)
    if _device_count(accelerator) >= 8:
        sides = _starts(8, accelerator)
        samples = interleaved(sides, min(repeats, _ROUNDS_OF_ALL_PEERS))
        fastest = min(peers, key=lambda peer: median(samples[peer]))
        finalists = {side: sides[side] for side in (fastest, RUN, SCRIPT)}
        for side, more in interleaved(finalists, repeats - _ROUNDS_OF_ALL_PEERS).items():
            samples[side] += more
        yield Measure(title.format(8), "s", samples, [Target(RUN, [fastest], 0.25), Target(SCRIPT, [fastest], 0.40)])


def _starts(ranks, accelerator):
    def job(launcher, side):
        timed = seconds_of if side == "trainer" else partial(for_peer, seconds_of)
        return timed(*(launcher(ranks) if callable(launcher) else launcher), SMALL, side, ranks, accelerator)

    return {
        HAND: partial(job, torchrun, "by_hand"),
        "Lightning": partial(job, PYTHON, "lightning"),
        "Fabric": partial(job, PYTHON, "fabric"),
        "Accelerate": partial(job, torchrun, "accelerate"),
        RUN: partial(job, [*OURS, "run", "--devices", ranks], "trainer"),
        SCRIPT: partial(job, PYTHON, "trainer"),
    }


def step(accelerator, repeats):
    targets = [Target(TRAINER, [HAND], 1.10), Target(RUNTIME, [HAND], 1.05)]
    for title, (ranks, data) in _STEPS.items():
        if ranks <= _device_count(accelerator):
            found = result_of(*torchrun(ranks), SMALL, "all", ranks, accelerator, 10 * repeats, data)
            yield Measure(title, "µs", _named(found, scale=1e6), targets)


def quick(accelerator, repeats):
    """A part of `throughput` that needs nothing but torch."""
    return throughput(accelerator, min(repeats, 2), ["ddp", "fsdp"])


def throughput(accelerator, repeats, strategies=STRATEGIES):
    ranks = min(2, _device_count(accelerator))
    for strategy in strategies:
        samples = _named(result_of(*torchrun(ranks), GPT, "speed", strategy, accelerator, 4 * repeats))
        yield Measure(f"GPT speed, {strategy}", "tokens/s", samples, [Target(TRAINER, [HAND], 0.98, at_least=True)])


def memory(accelerator, repeats):
    ranks, longer = min(2, _device_count(accelerator)), f"{TRAINER}, ten times the steps"

    def peak(*arguments):
        # Without this, glibc keeps freed tensors, and the resident size says more about luck than about use.
        return result_of(*torchrun(ranks), GPT, "memory", *arguments, MALLOC_MMAP_THRESHOLD_="65536") / 1e6

    for strategy in STRATEGIES:
        sides = {
            HAND: partial(for_peer, peak, strategy, accelerator, "by_hand", _MEMORY_STEPS),
            TRAINER: partial(peak, strategy, accelerator, "trainer", _MEMORY_STEPS),
            longer: partial(peak, strategy, accelerator, "trainer", 10 * _MEMORY_STEPS),
        }
        targets = [Target(TRAINER, [HAND], 1.05), Target(longer, [TRAINER], 1.02)]
        samples = interleaved(sides, min(repeats, FEWEST_ROUNDS))  # It hardly varies, so more would add nothing.
        yield Measure(f"GPT peak memory a rank, {strategy}", "MB", samples, targets)


def checkpoints(accelerator, repeats):
    options = ["--ranks", min(2, _device_count(accelerator)), "--accelerator", accelerator, "--repeats", repeats]
    for title, samples in result_of(*PYTHON, HERE / "jobs" / "checkpoints.py", *options).items():
        peer, ours = samples
        yield Measure(title, "s", samples, [Target(ours, [peer], 1.0)])
    found = result_of(*PYTHON, HERE / "jobs" / "background_saves.py", *options)
    peer, blocking, ours = found["pauses"]
    state = f"a state of {found['megabytes']:,} MB"
    for other, bound in ((blocking, 0.35), (peer, 1.0)):
        samples = {side: found["pauses"][side] for side in (other, ours)}
        yield Measure(f"The pause to save {state}", "s", samples, [Target(ours, [other], bound)])
    memory = {"the state": [found["megabytes"]] * repeats, "our extra memory": found["extra_megabytes"]}
    targets = [Target("our extra memory", ["the state"], 1.05)]
    yield Measure("Host memory of a background save, all ranks", "MB", memory, targets)


def _named(samples, scale=1):
    return {_NAMES.get(side, side.title()): [value * scale for value in values] for side, values in samples.items()}


def _device_count(accelerator):
    if accelerator == "cpu":
        return 1024
    return int(output_of(*PYTHON, "-c", "import torch; print(torch.cuda.device_count())"))


MEASURES = {group.__name__: group for group in (explain, startup, step, throughput, memory, checkpoints)}
