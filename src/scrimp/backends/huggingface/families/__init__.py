"""One file for each family of Hugging Face models. Importing them does not import torch."""
