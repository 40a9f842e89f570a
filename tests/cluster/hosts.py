"""Runs shell lines on the hosts of the cluster that scripts/slurm-cluster.sh starts."""

import os
import sys
import time
from pathlib import Path

from tests.processes import HANG_SECONDS, ROOT, STARTUP, run, started

SCRIPT = ROOT / "scripts" / "slurm-cluster.sh"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"
_PASSED_ON = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_DEVICE", "TPU_SKIP_MDS_QUERY")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        #: A path at which each node has a disk of its own.
        self.unshared = folder / "local"

    def run(self, line, host="login", **options):
        return run(*self._command(line, host), **options)

    def started(self, line, host="login"):
        return started(*self._command(line, host))

    def submit(self, arguments):
        """The job's id. Its output goes to job.log."""
        return self.run(f"sbatch --parsable --output=job.log --open-mode=append {arguments}").stdout.strip()

    def job(self, job):
        """The fields of `scontrol show job`."""
        words = self.run(f"scontrol --oneliner show job {job}").stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait(self, job):
        """The job's fields, once it has completed."""
        wait_until(lambda: not self.run(f"squeue --noheader --jobs={job}").stdout, f"the end of job {job}")
        fields = self.job(job)
        assert fields["JobState"] == "COMPLETED", job_log()
        return fields

    def _command(self, line, host):
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
            "PYTHONPATH": f"{ROOT}:{STARTUP}",
            **{name: os.environ[name] for name in _PASSED_ON},
        }
        settings = [f"{name}={value}" for name, value in variables.items()]
        return SCRIPT, "on", self.folder, host, "env", *settings, "bash", "-c", line


def job_log():
    log = Path("job.log")
    return log.read_text() if log.exists() else ""


def wait_until(condition, awaited, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{awaited} did not come in {seconds} s\n{job_log()}"
        time.sleep(0.5)
