"""Changes the files of the working folder as training scripts do, and prints what it then sees."""

import glob
import json
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from os import remove
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from accelerator_connector.tuning.isolation import Isolation

if sys.argv[1]:
    os.environ["ACCELERATOR_CONNECTOR_NO_OVERLAYFS"] = "1"
    Isolation([], ["prepared"]).restrict_rank()
seen = {}


def error_of(call, *args):
    try:
        call(*args)
    except OSError as error:
        return type(error).__name__


torch.save(torch.ones(2), "out/model.pt")
torch.save(obj=torch.ones(3), f=Path("out/absolute.pt").absolute())
safetensors.torch.save_file({"w": torch.ones(1)}, "out/model.safetensors")
np.save("out/array.npy", np.ones(4))
seen["tensors"] = [len(torch.load("out/model.pt")), len(torch.load("out/absolute.pt")), len(np.load("out/array.npy"))]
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
Path("prepared/data.txt").write_text("kept")
seen["errors"] = [
    error_of(os.mkdir, "out"),
    error_of(open, "out/notes.txt", "x"),
    error_of(open, "out/pruned.txt"),
    error_of(open, "missing/file", "w"),
    error_of(open, "stale/old.txt"),
    error_of(os.remove, "out/pruned.txt"),
    error_of(os.rmdir, "out"),
]
texts = ["train.log", "link/through.txt", *(f"out/{name}.txt" for name in ("notes", "best", "older")), "out/latest"]
seen["texts"] = [Path(name).read_text() for name in [*texts, *sorted(glob.glob("runs*/*")), "elsewhere/linked.txt"]]
seen["tree"] = sorted(os.path.normpath(f"{folder}/{name}") for folder, _, names in os.walk("out") for name in names)
seen["top"] = sorted(os.listdir()), sorted(glob.glob("stale*/**/*.txt", recursive=True))
print(json.dumps(seen))
if sys.argv[2:]:
    assert subprocess.run("echo gone > train.log", shell=True, stderr=subprocess.DEVNULL).returncode
