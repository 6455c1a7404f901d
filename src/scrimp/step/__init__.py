"""`TrainStep`: anyone's PyTorch model inside a budget. Private."""
