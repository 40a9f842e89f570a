import os

import pytest

from accelerator_connector import rank_zero_only


@pytest.fixture
def variables(mocker):
    """Empties `os.environ` for the test, and gives it to fill."""
    mocker.patch.dict(os.environ, clear=True)
    yield os.environ
    del rank_zero_only.rank
