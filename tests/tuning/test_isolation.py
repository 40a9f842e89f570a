import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import safetensors.torch
import torch

from accelerator_connector.tuning.isolation.advice import unfinished_data, with_advice
from accelerator_connector.tuning.isolation.landlock import has_landlock
from accelerator_connector.tuning.messages import Candidate
from accelerator_connector.tuning.results import TrialResult
from tests.processes import python
from tests.tuning.folders import OTHER_GROUP, USER

PROJECT = "train.log stale/old.txt runs/first.txt elsewhere/through.txt kept/file.txt .hidden/deep/file.txt"
PROJECT += " out/model.pt out/notes.txt out/best.txt out/previous.txt out/pruned.txt prepared/old.txt"
FILES = [f"project/{name}" for name in PROJECT.split()]
FILES += ["home/.cache/project/best.pt", "home/notes/a.txt", "hf/run/best.pt", "hf/datasets/mine/train.txt"]
KEPT = ["project/prepared/data.txt", "project/new/data/part.txt", "project/unpacked/part.txt", "hf/hub/models--new"]
KEPT += ["home/.cache/torch/hub/checkpoints/weights"]
#: "user" is an ordinary one, and "group" gives the files to a group that the user's namespace does not know.
MODES = ["overlayfs", "off"]
if os.geteuid() == 0 and not subprocess.run("unshare -m unshare -Urm true", shell=True, capture_output=True).returncode:
    MODES += ["overlayfs-user", "overlayfs-user-group", "off-user", "submount-user", "forbidden"]
OBSTACLES = {
    "off": "ACCELERATOR_CONNECTOR_NO_OVERLAYFS is set",
    "submount": "overlayfs cannot cover the working folder",
    "forbidden": "this system allows no user namespaces",
}


def state(root):
    """Every path's mode, and each file's bytes and time."""
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns),
        )
        for path in root.rglob("*")
    }


def make_files(root):
    for path in [root / one for one in FILES]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the user's {path.name}\n")
    for name in ("tmp", "hf/hub"):
        (root / name).mkdir()
    for folder in (root / "project/saved", root / "home/saved"):
        folder.mkdir()
        safetensors.torch.save_file({"w": torch.zeros(2)}, folder / "old.safetensors")
        torch.save(torch.zeros(2), folder / "old.pt")
        with closing(sqlite3.connect(folder / "old.db")) as database:
            database.executescript("create table runs(loss); insert into runs values (1)")
    (root / "project/link").symlink_to("elsewhere")
    for path in [root, *root.rglob("*")] if "user" in root.name else ():
        os.lchown(path, USER, OTHER_GROUP if "group" in root.name else USER)
    return state(root)


@pytest.fixture(scope="module")
def runs():
    """For each mode: what the script saw, and the files before and after."""
    base = Path(tempfile.mkdtemp(prefix="files, as: ", dir="/tmp"))  # Another user cannot enter pytest's folders.
    base.chmod(0o755)
    roots = [base / mode for mode in ["plain", *MODES]]
    before = list(map(make_files, roots))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("HF_", "XDG_", "TORCH_HOME"))]:
            patch.delenv(name)
        done = python("-m", "tests.tuning.file_operations", *map(str, roots), check=False)
    logs = "".join(path.read_text() for path in base.glob("*.log"))
    after = list(map(state, roots))
    shutil.rmtree(base)
    assert done.returncode == 0, logs + done.stderr
    seen = map(json.loads, done.stdout.splitlines())
    return dict(zip(["plain", *MODES], zip(seen, before, after, strict=True), strict=True))


@pytest.mark.parametrize("mode", MODES)
def test_an_isolated_script_sees_what_a_plain_one_sees_and_changes_only_writable_folders_and_caches(runs, mode):
    (seen, before, after), plain = runs[mode], dict(runs["plain"][0])
    warning = seen.pop("warning")
    if obstacle := OBSTACLES.get(mode.split("-")[0]):
        assert "weaker file isolation" in warning
        assert obstacle in warning or "TMPDIR" in warning
    elif warning:
        assert subprocess.run("unshare -Urm true", shell=True, capture_output=True).returncode or "TMPDIR" in warning
        pytest.skip(warning)
    if obstacle or "group" in mode:
        plain["existing"] = seen["existing"]
    assert {**seen, "warning": None} == plain
    assert [after.pop(name)[1][0] for name in KEPT] == [b"new"] * len(KEPT)
    if not warning or has_landlock():
        made = {str(parent) for name in KEPT for parent in Path(name).parents} - set(before)
        assert {name: value for name, value in after.items() if name not in made} == before


@pytest.mark.parametrize(
    "reason",
    [
        "PermissionError: [Errno 13] Permission denied: '/tmp/tune-a1_b/files/work/out'",
        "Exception: No such file or directory (os error 2)",
        "OperationalError: attempt to write a readonly database",
        "RuntimeError: Parent directory out does not exist.",
        "CalledProcessError: Command 'prepare.sh' returned non-zero exit status 1.",
    ],
)
def test_a_failure_about_files_names_the_option_and_no_scratch_folder(reason):
    assert with_advice(reason).startswith(reason.replace("/tmp/tune-a1_b/files", "").rstrip("."))
    assert with_advice(reason).endswith("--writable")
    assert with_advice("ZeroDivisionError: division by zero") == "ZeroDivisionError: division by zero"


def test_a_first_trial_that_is_cut_short_warns_of_the_folders_with_files():
    os.makedirs("data/half")
    os.mkdir("empty")
    cut, timed = (TrialResult(Candidate("any"), status) for status in ("timed out", "timed"))
    (warning,) = unfinished_data(["data", "empty", "removed"], [cut])
    assert "'data' may be incomplete" in warning
    assert unfinished_data(["data"], [timed, cut]) == []
