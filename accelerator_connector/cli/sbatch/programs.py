"""Finds the training program in a command, the launcher in front of it, and the flags that we recognise."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from .expansion import as_written, is_known
from .findings import Findings, Stop
from .shell import Shell

#: Found in a word of every command that may lead to training.
MAY_TRAIN = re.compile(r"srun|python|torchrun|accelerate|connector|mpirun|mpiexec|deepspeed|horovodrun|\buv$|\.py$")

_PYTHON = re.compile(r"python[0-9.]*")
_KINDS = {
    "srun": "srun",
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerator-connector": "ours",
    "accelerator_connector": "ours",
    "mpirun": "mpirun",
    "mpiexec": "mpirun",
    "accelerate": "other launcher",
    "deepspeed": "other launcher",
    "horovodrun": "other launcher",
    "bash": "shell",
    "sh": "shell",
}
# Commands that run the command in their later words.
_WRAPPERS = re.compile(
    r"env|time|exec|eval|command|nohup|nice|stdbuf|timeout|numactl|taskset|nsys|singularity|apptainer|shifter|enroot"
)
_RUNNERS = ("uv", "poetry", "conda", "mamba", "micromamba", "pixi", "pipenv", "hatch")
_HOUSEKEEPING = re.compile(
    r"hostname|nvidia-smi|echo|printf|printenv|env|date|mkdir|cp|mv|rm|ls|cat|tar|unzip|rsync|sleep|true|which|pip3?"
    r"|venv|df|free|lscpu|nproc|uname"
)
_SELECTION_FLAG = re.compile(
    r"(?:--|--trainer\.|\+*trainer\.)(strategy|accelerator|devices|num[-_]nodes|precision|gpus|num[-_]processes)(?:=(.*))?"
)


class Program(NamedTuple):
    #: "script", or a launcher: "srun", "torchrun", "ours", "mpirun", "other launcher".
    kind: str
    #: For a script its own name and arguments; for a launcher the words after its name.
    words: list[str]
    variables: Mapping[str, str]


def find_program(words: Sequence[str], variables: Mapping[str, str], launched: bool, depth: int = 0) -> Program | None:
    """None for a command that does not train. Under a launcher, a program that we do not know is taken to train."""
    names = [as_written(word).rpartition("/")[2] for word in words]
    wrapped = bool(names) and (_WRAPPERS.fullmatch(names[0]) or (names[0] in _RUNNERS and "run" in names[1:2]))
    for at, name in enumerate(names if wrapped else names[:1]):
        rest = list(words[at + 1 :])
        if names[0] == "env" and (assignment := re.fullmatch(r"(\w+)=(.*)", words[at])):
            variables = {**variables, assignment[1]: assignment[2]}
        elif _PYTHON.fullmatch(name):
            return _under_python(rest, variables)
        elif name == "-m" and names[0] == "uv":
            return _under_python(list(words[at:]), variables)
        elif _KINDS.get(name) == "shell":
            return _under_shell(rest, variables, launched, depth)
        elif name in _KINDS or name.startswith(("mpirun.", "mpiexec.")):
            return Program(_KINDS.get(name, "mpirun"), rest, variables)
        elif name.endswith(".py"):
            return Program("script", [words[at], *rest], variables)
    if not launched or not names or _HOUSEKEEPING.fullmatch(names[0]):
        return None
    return Program("script", list(words), variables)


def _under_python(words: list[str], variables: Mapping[str, str]) -> Program | None:
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-m", "-c", "-"):
        at += 2 if words[at] in ("-W", "-X") else 1
    if at == len(words) or words[at] in ("-c", "-") or words[at:] == ["-m"]:
        return None
    if words[at] != "-m":
        return Program("script", words[at:], variables)
    module = words[at + 1]
    if module in _KINDS:
        return Program(_KINDS[module], words[at + 2 :], variables)
    return None if _HOUSEKEEPING.fullmatch(module) else Program("script", words[at + 1 :], variables)


def _under_shell(words: list[str], variables: Mapping[str, str], launched: bool, depth: int) -> Program | None:
    """`bash -c '...'` expands its text with each task's own variables."""
    flag = next((at for at, word in enumerate(words) if re.fullmatch(r"-[a-z]*c", word)), None)
    if flag is None or flag + 1 == len(words) or depth > 3:
        return Program("script", words, variables) if launched and words else None
    if not is_known(words[flag + 1]) and not MAY_TRAIN.search(words[flag + 1]):
        raise Stop("unknown", f"The script does not tell what {as_written(words[flag + 1])} runs.")
    commands = Shell(words[flag + 1], variables, depth + 1).commands(MAY_TRAIN)
    found = [program for each in commands if (program := find_program(each.words, each.exported, False, depth + 1))]
    return found[-1] if found else None


def has_trainer_flags(words: Sequence[str]) -> bool:
    return any(map(_SELECTION_FLAG.fullmatch, words))


def script_flags(words: Sequence[str], line: int, findings: Findings) -> dict[str, object]:
    """The arguments that look like a Trainer's: `--devices 2`, `--trainer.devices=2` or `trainer.devices=2`."""
    flags: dict[str, object] = {}
    for word, following in pairwise([*words, ""]):
        if match := _SELECTION_FLAG.fullmatch(word):
            name, value = match[1].replace("-", "_"), following if match[2] is None else match[2]
            if not is_known(value):
                message = f"The script does not tell the value of {name}={as_written(value)}, so it is left out."
                findings.add("unknown", line, message, f"Give --{name.replace('_', '-')} to explain.")
            elif value:
                flags[name] = int(value) if re.fullmatch(r"-?[0-9]{1,9}", value) else value
    return flags


def launcher_options(words: Sequence[str], switches: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """A launcher's `--name value` options, with `-` for `_` and without the leading hyphens, and the words after."""
    options = {}
    at = 0
    while at < len(words) and words[at].startswith("-"):
        written, attached, value = words[at].partition("=")
        name = written.lstrip("-").replace("_", "-")
        at += 1
        if name in ("m", "module", ""):
            break
        if not attached and name not in switches and at < len(words):
            value = words[at]
            at += 1
        options[name] = value
    return options, list(words[at:])
