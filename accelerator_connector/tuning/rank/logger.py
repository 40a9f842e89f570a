"""The logger that takes the place of each of the script's in a trial."""

import tempfile

from ...training.loggers import SilentLogger


class TrialLogger(SilentLogger):
    """It has a folder, since scripts put files of their own in their logger's."""

    name, version = "trial", 0

    def __init__(self) -> None:
        vars(self).update(dict.fromkeys(("log_dir", "save_dir", "root_dir"), tempfile.gettempdir()))
