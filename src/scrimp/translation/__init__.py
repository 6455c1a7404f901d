"""Translation: settings, run folders, backends, training and inference."""
