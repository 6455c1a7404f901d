"""A pretrained model's tokenizer and language codes."""
