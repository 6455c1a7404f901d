"""Examples for a language model: conversations, completions and plain text."""
