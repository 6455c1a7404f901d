"""scrimp's own architectures, with hand-written backward passes."""
