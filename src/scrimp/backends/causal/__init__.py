"""The backend for Hugging Face's causal language models."""
