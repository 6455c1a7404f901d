"""The data pipeline, from token ids on disk to batches on a device."""
