"""The two ways in which the tests' processes start sooner."""

import sys

import pytest

from accelerator_connector import launch
from tests.processes import python

SCRIPT = """
import gc, os
class Cycle:
    def __del__(self, write=os.write):
        write(1, self.name.encode() + b" ")
def cycle(name):
    made = Cycle()
    made.name, made.itself = name, made
    return made
dropped, kept = cycle("dropped"), cycle("kept")
import torch
del dropped
gc.collect()
print(gc.isenabled(), any(one is torch.nn.Linear for one in gc.get_objects()), end=" ", flush=True)
"""


@pytest.mark.slow
def test_the_collector_skips_torch_and_none_of_the_scripts_objects():
    assert python("-c", SCRIPT).stdout == "dropped True False kept "


@pytest.mark.slow
@pytest.mark.parametrize("preloaded", [pytest.param(True, marks=pytest.mark.preload("transformers")), False])
def test_only_a_marked_tests_ranks_start_with_the_libraries(preloaded):
    found = launch(lambda: [name in sys.modules for name in ("peft", "torchmetrics", "lightning")], devices=1)
    assert found == [[preloaded, preloaded, False]]
