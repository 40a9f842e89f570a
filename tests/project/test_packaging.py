"""The package, installed away from the checkout, trains beside a user's own `environments` and `strategies`."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.processes import ROOT, python, run

pytestmark = pytest.mark.slow

SCRIPT = """
import accelerator_connector, environments, strategies, torch
from accelerator_connector import Trainer

class Model(torch.nn.Linear):
    def training_step(self, batch, batch_idx):
        return (self(batch) - 3 * batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)

model, trainer = Model(1, 1, bias=False), Trainer(strategy="ddp_sharded", accelerator="cpu", devices=2, max_epochs=1)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(40, 1)))
trainer.print(accelerator_connector.__file__, environments.OWNER, strategies.OWNER, round(model.weight.item(), 3))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed in a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines()
    for name in (name for name in listed if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", "-C", folder, *command)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, repository)
    return folder


def test_the_signposts_stay_out_of_the_wheel_and_the_sdist(built):
    with zipfile.ZipFile(next(built.glob("*.whl"))) as wheel, tarfile.open(next(built.glob("*.tar.gz"))) as sdist:
        installed, sources = wheel.namelist(), sdist.getnames()
    assert {name.split("/")[0] for name in installed if ".dist-info/" not in name} == {"accelerator_connector"}
    for name in ("py.typed", "cli/page.css", "strategies/ddp.py", "environments/slurm.py"):
        assert f"accelerator_connector/{name}" in installed
    assert not {name.split("/")[1] for name in sources} & {"strategies", "environments"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, built, repository, tmp_path):
    requirement = next(built.glob("*.whl")) if source == "wheel" else f"git+{repository.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", requirement)
    for name in ("environments", "strategies"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("OWNER = 'user'")
    Path("train.py").write_text(SCRIPT)
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    package = tmp_path / "site" / "accelerator_connector" / "__init__.py"
    assert python("train.py", env=installed).stdout == f"{package} user user 3.0\n"
    assert "single_device" in run("site/bin/accelerator-connector", "explain", "--devices", "1", env=installed).stdout
