"""Runtime, Trainer, and what they need: data, metrics, checkpoints, callbacks and loggers."""
