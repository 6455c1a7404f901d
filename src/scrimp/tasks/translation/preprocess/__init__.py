"""From a run's text files to its vocabulary and token ids."""
