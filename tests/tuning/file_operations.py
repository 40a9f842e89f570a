"""Changes the files of a project as training scripts do, and prints what it then sees.

Each word is a folder with a project, and names how it is isolated. Each gets a fork, so that torch loads once.
"""

import glob
import importlib
import io
import json
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import traceback
from contextlib import closing
from os import remove
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from accelerator_connector.tuning.isolation import Isolation
from accelerator_connector.tuning.isolation.libc import call
from accelerator_connector.tuning.isolation.writable import writable_folders
from tests.tuning.folders import OTHER_GROUP, USER

WRITABLE = ["prepared", "new/data", "unpacked", "unused"]


def error_of(function, *args):
    try:
        function(*args)
    except OSError as error:
        return type(error).__name__


def shell(line, **options):
    return subprocess.run(line, shell=True, capture_output=True, text=True, **options).stdout


def from_python():
    seen = {}
    torch.save(torch.ones(2), "out/model.pt")
    torch.save(obj=torch.ones(3), f=Path("out/absolute.pt").absolute())
    np.save("out/array.npy", np.ones(4))
    seen["tensors"] = (
        [len(torch.load(f"out/{name}.pt")) for name in ("model", "absolute")],
        len(np.load("out/array.npy")),
    )
    logging.FileHandler("train.log").emit(logging.makeLogRecord({"msg": "more"}))
    with open(file="link/through.txt", mode="w") as file:
        file.write("new")
    os.truncate("out/notes.txt", 1)
    os.chmod("out/notes.txt", 0o600)
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write("replaced")
    os.replace(file.name, "out/best.txt")
    os.rename("out/previous.txt", "out/older.txt")
    Path("out/older.txt").write_text("over the renamed one")
    Path("runs/second.txt").write_text("new")
    os.rename("runs", "runs.bak")
    os.rename(".hidden/deep", "shown")
    os.symlink("notes.txt", "out/latest")
    os.symlink(os.path.abspath("elsewhere"), "own_link")
    Path("own_link/linked.txt").write_text("through its own link")
    shutil.copy2("train.log", "out/copy.log")
    remove("out/pruned.txt")
    shutil.rmtree("stale")
    os.makedirs("stale/new/deep")
    Path("stale/new/deep/made.txt").touch()
    shutil.copytree("stale", "stale2")
    with tarfile.open("out/all.tar", "w") as archive:
        archive.add("train.log")
    seen["errors"] = [
        error_of(os.mkdir, "out"),
        error_of(open, "out/notes.txt", "x"),
        error_of(open, "out/pruned.txt"),
        error_of(open, "missing/file", "w"),
        error_of(open, "stale/old.txt"),
        error_of(os.remove, "out/pruned.txt"),
        error_of(os.rmdir, "out"),
        error_of(os.chdir, "missing"),
    ]
    texts = ["train.log", "link/through.txt", "out/latest", "elsewhere/linked.txt", "shown/file.txt"]
    texts += [*(f"out/{name}.txt" for name in ("notes", "best", "older")), *sorted(glob.glob("runs*/*"))]
    seen["texts"] = [Path(name).read_text() for name in texts]
    seen["tree"] = sorted(one.path for one in os.scandir("out")), sorted(glob.glob("stale*/**/*.txt", recursive=True))
    return seen


def from_native_code():
    os.makedirs("outputs/today")
    os.chdir("outputs/today")
    np.savetxt("table.txt", [1, 2])
    safetensors.torch.save_file({"w": torch.ones(1)}, "model.safetensors")
    torch.save(torch.ones(5), "model.pt")
    io.FileIO(os.path.abspath("raw"), "w").write(b"raw")
    sqlite3.connect("runs.db").execute("create table runs(loss)")
    seen = [list(safetensors.torch.load_file("model.safetensors")), len(torch.load("model.pt", mmap=True))]
    seen += [sorted(os.listdir()), Path("../../kept/file.txt").read_text(), shell("cat raw ../../kept/file.txt")]
    os.chdir("../..")
    shell("mkdir -p shards/0 && echo 'SIZE = 7' > shards/0/generated.py")
    sys.path.insert(0, "shards/0")
    seen += [
        importlib.import_module("generated").SIZE,
        shell("ls", cwd="shards"),
        shutil.disk_usage("shards").total > 0,
    ]
    with open("/dev/stderr", "w") as stream:
        stream.write("a line\n")
    return seen


def through_native_libraries(folder):
    """Over files that exist, as `save_pretrained` and `from_pretrained` would."""
    safetensors.torch.save_file({"w": torch.ones(2)}, f"{folder}/old.safetensors")
    torch.save(torch.ones(2), f"{folder}/old.pt")
    with closing(sqlite3.connect(Path(folder, "old.db"))) as database, database:
        database.execute("insert into runs values (2)")
    return [
        safetensors.torch.load_file(f"{folder}/old.safetensors")["w"].tolist(),
        torch.load(f"{folder}/old.pt", mmap=True).tolist(),
        sqlite3.connect(database=f"{folder}/old.db").execute("select * from runs").fetchall(),
        sqlite3.connect(":memory:").execute("select 1").fetchall(),
        bool(safetensors.safe_open | None),
    ]


def in_caches_and_writable_folders():
    cache, hugging_face = Path.home() / ".cache", Path(os.environ["HF_HOME"])
    shutil.rmtree(cache / "project")
    for name in ("run/best.pt", "datasets/mine/train.txt", "hub/models--new"):
        (hugging_face / name).write_text("new")
    (cache / "torch/hub/checkpoints").mkdir(parents=True)
    (cache / "torch/hub/checkpoints/weights").write_text("new")
    Path("prepared/data.txt").write_text("new")
    seen = [(cache / "project").exists(), os.path.exists("new"), os.path.isdir("new/data"), Path("unused").exists()]
    os.makedirs("new/data")
    seen.append(os.path.isdir("new/data"))
    Path("new/data/part.txt").write_text("new")
    os.mkdir("unpacking")
    Path("unpacking/part.txt").write_text("new")
    os.rename("unpacking", "unpacked")
    return [*seen, os.listdir("unpacked")]


def over_existing_files():
    """What only overlayfs allows. Elsewhere it must at least change nothing."""
    shell("echo gone > kept/file.txt; rm -r ~/notes; chmod -R 700 kept; echo new > ~/new.txt")
    return shell("cat kept/file.txt; ls ~")


def script():
    seen = {**from_python(), "native": from_native_code(), "caches": in_caches_and_writable_folders()}
    seen["libraries"] = [through_native_libraries(folder) for folder in ("saved", Path.home() / "saved")]
    return {**seen, "top": sorted(set(os.listdir()) - {"unused"}), "existing": over_existing_files()}


def in_fork(function, *args):
    if child := os.fork():
        assert not os.waitpid(child, 0)[1]
        return
    try:
        function(*args)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def report(isolation=None):
    if isolation:
        isolation.restrict_rank()
    print(json.dumps({**script(), "warning": isolation and isolation.warning}), flush=True)


def node(root, made):
    isolation = Isolation([root], WRITABLE, made)
    in_fork(report, isolation)
    isolation.discard()


def run(root):
    mode = os.path.basename(root).split("-")
    os.chdir(f"{root}/project")
    os.environ.update(HOME=f"{root}/home", HF_HOME=f"{root}/hf", TMPDIR=f"{root}/tmp")
    os.environ["ACCELERATOR_CONNECTOR_NO_OVERLAYFS"] = str(int("off" in mode))
    tempfile.tempdir = None
    with open(f"{root}/../{os.path.basename(root)}.log", "w") as log:  # A trial's output goes to a file too.
        os.dup2(log.fileno(), 2)
        os.fchmod(2, 0o666)
    if "submount" in mode:  # In a namespace of its own, with private mounts.
        call("unshare", 0x20000)
        call("mount", b"none", b"/", None, 0x44000, None)
        call("mount", b"kept", b"kept", None, 0x1000, None)
    if "forbidden" in mode:  # This limit belongs to the new user namespace alone.
        call("unshare", 0x10000000)
        for name, text in {"setgroups": "deny", "uid_map": "0 0 1", "gid_map": "0 0 1"}.items():
            Path("/proc/self", name).write_text(text)
        Path("/proc/sys/user/max_mnt_namespaces").write_text("0")
    if "user" in mode:
        os.setgroups([OTHER_GROUP])
        os.setgid(USER)
        os.setuid(USER)
        call("prctl", 4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as after an exec.
    if "plain" in mode:
        return report()
    with writable_folders(WRITABLE) as made:
        in_fork(node, root, made)


if __name__ == "__main__":
    # These import late, and an ordinary user may be unable to read root's Python.
    torch.save(torch.ones(1), buffer := io.BytesIO())
    torch.load(io.BytesIO(buffer.getvalue()))
    np.savetxt(io.BytesIO(), [1])
    import bz2, gzip, lzma  # noqa: E401, F401, I001

    for folder in sys.argv[1:]:
        in_fork(run, folder)
