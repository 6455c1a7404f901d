"""Chat: teaching a language model its answers, and generating with it."""
