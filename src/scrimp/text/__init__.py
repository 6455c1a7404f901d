"""Text files, vocabularies, token ids on disk and batches. Private, and free of torch."""
