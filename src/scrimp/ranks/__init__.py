"""Several processes as one: joining, collectives, and saving what they split. Private."""
