"""The arithmetic that divides a budget and splits batches. Nothing here imports torch."""
