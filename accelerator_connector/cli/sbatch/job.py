"""Follows a batch script to its training commands, and resolves the plan of every rank that they would start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from ...selection.machine import Machine
from ...selection.plan import Plan
from ...selection.resolver import resolve
from . import agents, placement
from .expansion import as_written, is_known
from .findings import Findings, Stop, counted
from .options import read_directives, read_options
from .placement import Layout, Process
from .programs import MAY_TRAIN, Program, find_program, has_trainer_flags, script_flags
from .shell import Command, Shell

_MOST_COMMANDS = 64
# Where the script does not tell their values, these are left out with a word. Others are left out silently.
_TELLING = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "CUDA_VISIBLE_DEVICES")
_STARTS_ITS_RANKS = ("subprocess", "spawn", "fork", "xla")


class Rank(NamedTuple):
    host: str
    #: The GPUs that it sees, among which its device counts.
    visible_gpus: str | None
    plan: Plan


class Step(NamedTuple):
    line: int
    command: str
    ranks: list[Rank]


class DryRun:
    """`flags` are those that the training script gives its Trainer, and `machine` describes one node."""

    def __init__(self, flags: Mapping[str, Any], machine: Machine | None) -> None:
        self.findings = Findings()
        self.steps: list[Step] = []
        self.job: Layout | None = None
        self._flags = flags
        self._machine = machine or Machine()
        self._described = machine is not None

    def follow(self, text: str) -> None:
        try:
            self.job = job = placement.job_layout(read_directives(text, self.findings), self.findings)
            self._check_machine(job)
            for command, program, step_id in self._training_commands(text, job):
                try:
                    self._follow_command(job, command, program, step_id)
                except Stop as stop:
                    stop.record(self.findings, command.line)
        except Stop as stop:
            stop.record(self.findings, None)
        else:
            if not self.steps and not self.findings.has_error():
                fix = "A dry run follows srun, torchrun, mpirun, `accelerator-connector run` and python."
                self.findings.add("unknown", None, "No training command could be laid out.", fix)

    def _check_machine(self, job: Layout) -> None:
        asked, there = max(job.gpus), self._machine.cuda
        if self._described and asked > there:
            message = f"The job asks for {asked} GPUs on a node, and --machine has {there}."
            raise Stop("error", message, "Ask for fewer GPUs on each node.")
        if there and not asked:
            message = "The job asks for no GPU, and most clusters then show it none. It is laid out with all of them."
            self.findings.add("warning", None, message, f"Write #SBATCH --gpus-per-node={there}.")

    def _training_commands(self, text: str, job: Layout) -> list[tuple[Command, Program, int]]:
        """Each with the id that its step would have."""
        found: list[tuple[Command, Program, int]] = []
        steps = 0
        for command in Shell(text, placement.batch_variables(job)).commands(MAY_TRAIN):
            program = find_program(command.words, command.exported, launched=False)
            if program is None:
                continue
            if len(found) == _MOST_COMMANDS:
                self.findings.add("unknown", command.line, f"Only the first {_MOST_COMMANDS} commands are followed.")
                break
            if self._trains(program, command.line):
                found.append((command, program, steps))
            steps += program.kind == "srun"
        if all(program.kind == "script" for _, program, _ in found):
            return found
        training = []
        for command, program, step_id in found:
            if program.kind != "script" or has_trainer_flags(program.words):
                training.append((command, program, step_id))
            else:
                message = f"{as_written(program.words[0])} runs once, on the first node, and is taken not to train."
                self.findings.add("unknown", command.line, message)
        return training

    def _trains(self, program: Program, line: int) -> bool:
        try:
            if program.kind == "srun":
                inner = find_program(read_options(program.words, line)[1], program.variables, launched=True)
                return inner is not None and (inner.kind == "srun" or self._trains(inner, line))
        except Stop:
            # Following the command will report it.
            return True
        return program.kind != "ours" or program.words[:1] == ["run"]

    def _follow_command(self, job: Layout, command: Command, program: Program, step_id: int) -> None:
        line = command.line
        under_srun = program.kind == "srun"
        if under_srun:
            options, words = read_options(program.words, line)
            if ":" in words or (words and not is_known(words[0]) and not MAY_TRAIN.search(words[0])):
                what = "Heterogeneous steps are" if ":" in words else f"What {as_written(words[0])} stands for is"
                raise Stop("unknown", f"{what} not laid out.", "Try a task's saved `env` with --env-file.")
            layout = placement.step_layout(job, options, line, self.findings)
            tasks = placement.step_tasks(layout, program.variables, step_id)
            programs = [each for task in tasks if (each := find_program(words, task.variables, launched=True))]
        else:
            layout, programs = job, [program]
            tasks = [Process(job.hosts[0], 0, dict(program.variables), job.gpus[0])]
        tasks = [task._replace(gpus=self._gpus(task, job)) for task in tasks]
        processes, words = self._processes(job, tasks, programs, line)
        flags = self._merged_flags(script_flags(words, line, self.findings), line)
        try:
            ranks = [rank for process in processes for rank in self._ranks(process, job, flags, line)]
        except Stop as stop:
            # The refusal names SLURM's variables, and the user wrote the options behind them.
            written = ", ".join(f"{each} on line {each.line}" for each in (job.options | layout.options).values())
            stop.message += f" The script has {written}." if written else ""
            raise
        ranks.sort(key=lambda rank: rank.plan.global_rank)
        self.steps.append(Step(line, " ".join(map(as_written, command.words)), ranks))
        if command.conditional:
            self.findings.add("unknown", line, "This line is in a branch, loop or function; it is shown as run once.")
        if words and as_written(words[0]).endswith((".sh", ".bash")):
            message = f"{as_written(words[0])} is not read; it is taken to start the training script with no launcher."
            self.findings.add("unknown", line, message)
        self._check_use(layout, ranks, under_srun or program.kind == "mpirun", program.kind == "script", line)

    def _processes(
        self, job: Layout, tasks: list[Process], programs: Sequence[Program], line: int
    ) -> tuple[list[Process], list[str]]:
        """The processes that would run the training script, and that script's words."""
        kind = programs[0].kind if len(programs) == len(tasks) else "uneven"
        if kind == "script":
            pairs = zip(tasks, programs, strict=True)
            return [task._replace(variables=dict(each.variables)) for task, each in pairs], programs[0].words
        if kind == "torchrun":
            return agents.under_torchrun(tasks, programs, line, self.findings)
        if kind == "ours":
            return agents.under_run(tasks, programs, self._ranks_of_run, line, self.findings)
        if kind == "mpirun" and "SLURM_STEP_ID" not in programs[0].variables:
            placement.note_uneven_placement(job.tasks, job.options, line, self.findings)
            return agents.under_mpirun(job, programs[0]), programs[0].words
        message = "This line uses a launcher whose ranks are not laid out."
        raise Stop("unknown", message, "Try a rank's saved `env` with --env-file.")

    def _merged_flags(self, on_line: Mapping[str, object], line: int) -> dict[str, Any]:
        for name, value in on_line.items():
            if name in self._flags and str(self._flags[name]) != str(value):
                message = f"explain was given {name}={self._flags[name]}, which replaces this line's {name}={value}."
                self.findings.add("warning", line, message)
        return {**on_line, **self._flags}

    def _gpus(self, process: Process, job: Layout) -> int:
        return process.gpus if any(job.gpus) else self._machine.cuda

    def _resolve(self, variables: Mapping[str, str], gpus: int, flags: Mapping[str, Any]) -> Plan:
        try:
            plan = resolve(env=variables, machine=replace(self._machine, cuda=gpus), **flags)
            if plan.launch_refusal:
                raise plan.launch_refusal
        except ConfigurationError as refusal:
            raise Stop("error", refusal.problem, refusal.fix) from None
        return plan

    def _ranks_of_run(self, task: Process, flags: Mapping[str, object]) -> int:
        return self._resolve({}, task.gpus, flags).world_size

    def _ranks(self, process: Process, job: Layout, flags: Mapping[str, Any], line: int) -> list[Rank]:
        variables = {name: value for name, value in process.variables.items() if is_known(value)}
        for name in _TELLING:
            if name in process.variables and name not in variables:
                self.findings.add("unknown", line, f"The script does not tell the value of {name}, so it is left out.")
        plan = self._resolve(variables, self._gpus(process, job), flags)
        for warning in plan.warnings:
            self.findings.add("warning", line, warning)
        local = range(plan.local_world_size or 1)
        plans = [plan.for_local_rank(rank) for rank in local] if plan.launcher in _STARTS_ITS_RANKS else [plan]
        return [Rank(process.host, variables.get("CUDA_VISIBLE_DEVICES"), each) for each in plans]

    def _check_use(self, layout: Layout, ranks: list[Rank], launched: bool, plain: bool, line: int) -> None:
        """Whether the ranks form one job, and use what it waited in the queue for."""
        first, nodes, tasks = ranks[0].plan, len(layout.hosts), sum(layout.tasks)
        if not launched and (nodes > 1 or (plain and max(first.world_size, len(first.devices)) < tasks)):
            self.findings.add(
                "error",
                line,
                f"There is no srun on this line, so it runs once, on the first node: the job has {tasks} tasks on "
                f"{counted(nodes, 'node')}, and {counted(len(ranks), 'rank')} would train.",
                "Put srun in front of it.",
            )
        elif [rank.plan.global_rank for rank in ranks] != list(range(first.world_size)):
            if first.environment == "local" and first.num_nodes == 1:
                self.findings.add("warning", line, "Detection is off, so each task trains alone.")
            else:
                message = f"The ranks expect a world of {first.world_size}, but these {len(ranks)} do not fill it once."
                self.findings.add("error", line, message, "Do not export RANK, LOCAL_RANK, NODE_RANK or WORLD_SIZE.")
        elif sharing := _sharing_a_gpu(ranks):
            fix = "Bind each task to a GPU of its own, or leave --gpu-bind and CUDA_VISIBLE_DEVICES out."
            self.findings.add("error", line, f"Ranks {sharing[0]} and {sharing[1]} would use the same GPU.", fix)
        else:
            drives = len(first.devices) if first.local_world_size == 1 else 1
            used = len(ranks) * drives if first.accelerator == "cuda" else 0
            if used < sum(layout.gpus):
                fix = "Start one task for each GPU, or one on each node, and leave `devices` out."
                self.findings.add("warning", line, f"Only {used} of the {sum(layout.gpus)} GPUs would be used.", fix)


def _sharing_a_gpu(ranks: list[Rank]) -> tuple[int, int] | None:
    users: dict[tuple[str, str], int] = {}
    for host, visible, plan in ranks:
        if visible and plan.accelerator == "cuda":
            gpu = visible.split(",")[int(plan.device.partition(":")[2])].strip()
            if (first := users.setdefault((host, gpu), plan.global_rank)) != plan.global_rank:
                return first, plan.global_rank
    return None
