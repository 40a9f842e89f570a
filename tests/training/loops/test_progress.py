"""What a fit prints: the plan once, then a bar on a real terminal and plain lines anywhere else."""

import contextlib
import os
import pty
import re
import sys

import pytest

from accelerator_connector.training.loops import progress
from tests.helpers import Regression, loader, quiet_trainer
from tests.processes import started

RATE = r"[\d,.]+ batches/s"
TIMING = (
    r"timing  [\d,.]+ samples/s, [\d.]+ m?s a step, \d+% of it waiting for data, "
    r"\d+% of the time in warm-up, validation, saves and logging"
)


class Showing(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("[red]acc\x1b[2J", 0.25, prog_bar=True)
        self.log("unshown", 1)


def test_a_log_gets_the_plan_once_a_line_for_each_epoch_and_the_timing(capsys):
    trainer = quiet_trainer(enable_progress_bar=True, max_epochs=2)
    trainer.fit(Showing(), loader(), loader())
    trainer.validate(dataloaders=loader(), verbose=False)
    out, err = capsys.readouterr()
    plan, *lines, timing = err.splitlines()
    assert re.fullmatch(TIMING, timing)
    assert (out, plan) == ("", "single_device on cpu, precision 32-true, launcher inline, environment local")
    name = re.escape(repr("[red]acc\x1b[2J"))
    for epoch, line in zip(range(2), lines, strict=True):
        assert re.fullmatch(rf"epoch {epoch}  6/6  {RATE}  took 0:00:\d\d  loss=[\d.]+  {name}=0.25", line)


def test_a_long_epoch_gets_a_line_every_half_minute_with_the_time_left(capsys, monkeypatch):
    trainer = quiet_trainer(enable_progress_bar=True)
    monkeypatch.setattr(progress, "monotonic", lambda: 10.0 * trainer.global_step)
    trainer.fit(Regression(), loader(3))
    assert [line.partition("  loss=")[0] for line in capsys.readouterr().err.splitlines()[1:-1]] == [
        "epoch 0  3/8  0.1 batches/s  0:00:50 left",
        "epoch 0  6/8  0.1 batches/s  0:00:20 left",
        "epoch 0  8/8  0.1 batches/s  took 0:01:20",
    ]


def test_a_stream_has_no_total(capsys):
    quiet_trainer(enable_progress_bar=True).fit(Regression(), (batch for batch in loader()))
    assert "epoch 0  6/?  " in capsys.readouterr().err


SCRIPT = """
from accelerator_connector.training.loops import progress
from tests.helpers import Regression, loader, quiet_trainer

class Talking(Regression):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.print("batch", batch_idx)

progress.BarDisplay.interval = 0
quiet_trainer(enable_progress_bar=True, strategy="ddp_fork", devices=2).fit(Talking(), loader(), loader())
"""


@pytest.mark.slow
def test_a_terminal_gets_rank_0s_bar_and_a_pipe_keeps_what_the_script_prints():
    reader, terminal = pty.openpty()
    with started(sys.executable, "-c", SCRIPT, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"}) as process:
        os.close(terminal)
        screen = b""
        with contextlib.suppress(OSError):  # how Linux says that the last writer has gone
            while chunk := os.read(reader, 4096):
                screen += chunk
        os.close(reader)
        assert (process.stdout.read(), process.wait()) == ("batch 0\nbatch 1\nbatch 2\n", 0), screen
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", screen.decode())
    assert re.search(rf"epoch 0 +[━╸╺ -]+ 2/3  {RATE}  0:00:\d\d left  loss=[\d.]+", text)
    assert re.search(r"validation +[━╸╺ -]+ 3/3", text)
    assert text.count("launcher fork") == text.count("took") == 1
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l"), "the cursor is left hidden"
