"""From a budget to the choices that fit it. Plain arithmetic, private, and free of torch."""
