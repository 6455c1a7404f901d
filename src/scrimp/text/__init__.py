"""Text files, subword vocabularies, and BLEU and chrF scores. Private, and free of torch."""
