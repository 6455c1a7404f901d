"""The backend for pretrained encoder-decoders of transformers."""
