"""The training loop, with its start-up checks, data loader and validation."""
