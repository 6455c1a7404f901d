"""The training loop and the run folder. Nothing here knows a task or a model."""
