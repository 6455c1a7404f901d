"""Loading and saving a model and its optimizer, without holding either of them whole."""
