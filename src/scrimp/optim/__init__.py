"""Optimizers and learning rate schedules. Private."""
