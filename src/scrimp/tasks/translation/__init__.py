"""Translation: from files of pairs to batches and BLEU, and from a model to translations."""
