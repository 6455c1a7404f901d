"""From token ids on disk to batches on a device."""
