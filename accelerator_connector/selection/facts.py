"""The detected launcher and hardware."""

import os
from collections.abc import Mapping

from .._utils.text import counted
from .._utils.values import parse_int
from ..environments import ClusterEnvironment
from ..environments.detection import catalog as environments
from ..environments.detection.handover import LaunchInfo
from ..environments.detection.overrides import RANKS, is_override, read_topology
from ..environments.detection.variables import Variables
from ..errors import ConfigurationError
from . import probe
from .catalog import DEVICE_KINDS, traits_of
from .flags import parser
from .flags.exported import merge_exported_flags
from .flags.fixes import shown
from .flags.request import Request, Setting
from .flags.values import MOST_DEVICES, BadValue, is_left_out
from .machine import Machine
from .outcomes import Decision

#: The environment of the ranks that `accelerator-connector run` and `launch` start.
RUN = "run"


class Facts:
    """Who started this process, and which devices it sees. The flags given to `run` are merged into `request`."""

    def __init__(self, request: Request, env: Variables | None, machine: Machine | None, launches: bool) -> None:
        if env is not None and not isinstance(env, Mapping):
            problem = f"env is a {type(env).__name__}, not a mapping of variables."  # Its value may hold secrets.
            raise ConfigurationError(problem, "Pass one such as env={'RANK': '0'}.")
        self.notes: list[str] = []
        self.warnings: list[str] = []
        #: The flag or variable that forced the environment.
        self.forced_by = ""
        as_text = {name: str(value) for name, value in (env or {}).items() if value is not None}
        self.variables: Variables = os.environ if env is None else as_text
        launch = LaunchInfo.read(self.variables)
        # A rank that a Trainer started resolves as its parent did, so it goes back to the parent's variables.
        parent = launch if launch and launch.launcher != RUN else None
        #: The local rank of such a rank. None in any other process.
        self.child_rank = (parse_int(self.variables.get("LOCAL_RANK")) or 0) if parent else None
        while launch and launch.launcher != RUN:
            self.variables = launch.restore(self.variables)
            launch = LaunchInfo.read(self.variables)
        if launch and request.value("environment") != "local":
            self.notes += parser.merge_launcher_flags(request, launch.flags)
            request.add("environment", Setting(RUN, "started by `run` or `launch`", implied=True))
        self._read_environment(request)
        if self._hides_a_launcher(request):
            label, shows = request.label("environment"), self._quoted("LOCAL_RANK")
            if "requeue_signal" in request.settings:  # That is what the object was given for.
                self.notes.append(f"{label} only sets the requeueing, since a launcher further in set {shows}.")
                request.forget("environment")
                self.forced_by = ""
                self._read_environment(request)
            else:
                self.warnings.append(
                    f"{label} ignores the launcher that started this process ({shows}), so its processes do not form "
                    'one job. Leave it out to use that launcher\'s ranks, or pass environment="local" to train alone.'
                )
        merge_exported_flags(request, self.variables, self.environment.name)
        self.warnings += self.topology.warnings

        if machine is not None and not isinstance(machine, Machine):
            raise ConfigurationError(f"machine={shown(machine)} is not a Machine.", "Pass one such as Machine(cuda=8).")
        self.probed = machine is None
        self.machine = machine = machine or probe.probe(self.variables)
        self.emulates_tpu = not self.machine.tpu and probe.xla_uses_the_cpu(self.variables)
        #: Kind of accelerator -> how many of them the hardware shows.
        self.counts = {"cuda": machine.cuda, "mps": machine.mps, "tpu": machine.tpu, "ipu": machine.ipu}
        # This shell's CUDA_VISIBLE_DEVICES says nothing about a machine that was only described.
        if env is not None and "CUDA_VISIBLE_DEVICES" in self.variables:
            self.counts["cuda"] = min(self.machine.cuda, len(probe.listed_gpus(self.variables["CUDA_VISIBLE_DEVICES"])))
        if env is not None and not self.probed:
            self.counts["tpu"] = probe.visible_chips(self.variables, machine.tpu)

        #: The launcher table's `script`.
        self.script = "repeatable"
        if parent:
            self.script = parent.script
        elif self.machine.interactive:
            self.script = "notebook"
        elif launches or (env is None and self.probed):  # A described job is not started from this process.
            self.script = probe.script_kind()

    def _read_environment(self, request: Request) -> None:
        self.environment, self.decision = self._find_environment(request)
        self.traits = traits_of(self.environment.name)
        self.topology = read_topology(self.environment, self.variables)

    def _hides_a_launcher(self, request: Request) -> bool:
        """Whether an injected environment counts other processes than the launcher that set LOCAL_RANK."""
        if self.environment is not request.value("environment"):
            return False
        local_rank, world = (parse_int(self.variables.get(name)) for name in ("LOCAL_RANK", "WORLD_SIZE"))
        sources = self.topology.sources
        counts_them = sources.get("local_rank") == "LOCAL_RANK" or any(is_override(sources, name) for name in RANKS)
        if local_rank is None or counts_them:
            return False
        return (self.topology.world_size or 1) != (world or local_rank + 1) and max(world or 0, local_rank + 1) > 1

    def visible(self, accelerator: str) -> int | None:
        """How many devices of this kind there are. None is no limit: the CPU, or devices that are counted at launch."""
        if accelerator == "tpu" and self.emulates_tpu:
            count = parse_int(self.variables.get("CPU_NUM_DEVICES", "").strip() or 1)
            if count is None or not 1 <= count <= MOST_DEVICES:
                problem = f"The variable {self._quoted('CPU_NUM_DEVICES')} is not a count from 1 to {MOST_DEVICES:,}."
                raise ConfigurationError(problem, "Set it to the number of CPU devices that XLA should show.")
            return count
        count = self.counts.get(accelerator)
        return None if not count and DEVICE_KINDS[accelerator].counted_by else count

    def describe_machine(self) -> str:
        hidden = "CUDA_VISIBLE_DEVICES" in self.variables and not self.counts["cuda"]
        return f"{self.machine}; {self._quoted('CUDA_VISIBLE_DEVICES')}" if hidden else str(self.machine)

    def describe_visible(self, accelerator: str) -> str:
        count = self.visible(accelerator) or 0
        text = f"{counted(count, f'{accelerator} device')} {'is' if count == 1 else 'are'} visible"
        for_tpu = "CPU_NUM_DEVICES" if self.emulates_tpu else probe.VISIBLE_CHIPS
        variable = {"cuda": "CUDA_VISIBLE_DEVICES", "tpu": for_tpu}.get(accelerator)
        return f"{text} ({self._quoted(variable)})" if variable and variable in self.variables else text

    def source(self, field: str, default: str = "") -> str:
        """The variable that gave one of the topology's fields, with its value."""
        variable = self.topology.sources.get(field)
        return self._quoted(variable) if variable else default or f"the {self.environment.name} environment"

    def _quoted(self, variable: str) -> str:
        value = self.variables.get(variable)
        if value is None:
            return variable
        return f"{variable}={value if len(value) <= 60 and value.isprintable() else shown(value)}"

    def _find_environment(self, request: Request) -> tuple[ClusterEnvironment, Decision]:
        forced, label = request.value("environment"), request.label("environment")
        override = self.variables.get(environments.OVERRIDE_VARIABLE, "").strip()
        if forced is None and override and not is_left_out(override):
            label = self._quoted(environments.OVERRIDE_VARIABLE)
            try:
                forced = parser.environment_name(override)
            except BadValue as bad:
                raise ConfigurationError(f"The variable {label} {bad.problem}", f"Unset it. {bad.advice}") from None
        if forced is None or forced == RUN:
            environment, row, _ = environments.explain_detection(self.variables)
            if forced in (None, environment.name):
                return environment, Decision("environment", row.id, environment.name, row.reason)
        self.forced_by = label
        environment = environments.load(forced) if isinstance(forced, str) else forced
        reason = "It was asked for, so nothing was detected."
        return environment, Decision("environment", None, environment.name, reason)
