"""Neural network layers and losses that run within a memory budget."""

from scrimp.nn._cross_entropy import linear_cross_entropy
from scrimp.nn._rnn import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "linear_cross_entropy"]
