"""`TrainStep`: one update of any PyTorch model inside a budget."""
