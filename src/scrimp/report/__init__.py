"""Reports of a run: one HTML page, and TensorBoard events. Private, and free of torch."""
