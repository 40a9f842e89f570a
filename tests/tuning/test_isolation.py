import json
import os
from pathlib import Path

from accelerator_connector.tuning.isolation.landlock import has_landlock
from tests.processes import python
from tests.tuning.folders import contents

FILES = "train.log stale/old.txt runs/first.txt elsewhere/through.txt out/model.pt"
FILES += " out/notes.txt out/best.txt out/previous.txt out/pruned.txt"


def project(name):
    for path in [Path(name, one) for one in FILES.split()]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the user's {path.name}\n")
    os.mkdir(f"{name}/prepared")
    os.symlink("elsewhere", f"{name}/link")
    return name


def test_an_isolated_script_sees_what_a_plain_one_sees_and_changes_only_the_writable_folder():
    def seen(folder, *arguments):
        return json.loads(python("-m", "tests.tuning.file_operations", *arguments, cwd=folder).stdout)

    before = contents(project("isolated"))
    isolated = seen("isolated", os.path.abspath("scratch"), *["native"] * has_landlock())
    assert isolated == seen(project("plain"), "")
    after = contents("isolated")
    assert after.pop("isolated/prepared/data.txt")[0] == b"kept"
    assert after == before
