"""Callbacks. Their hooks have the model's names, with `(trainer, model)` in front of the arguments."""

from .base import Callback
from .early_stopping import EarlyStopping
from .model_checkpoint import ModelCheckpoint

__all__ = ["Callback", "EarlyStopping", "ModelCheckpoint"]
