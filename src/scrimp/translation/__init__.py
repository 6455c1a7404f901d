"""Translation models, their training, search and run folders. Private."""
