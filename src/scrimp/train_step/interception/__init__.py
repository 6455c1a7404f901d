"""Replacing some of a model's torch calls with forms that need less memory."""
