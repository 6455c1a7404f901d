"""A run as one HTML page, and as TensorBoard events. Private, and free of torch."""
