"""Neural network operations that work inside a stated number of bytes."""

from scrimp.nn._cross_entropy import linear_cross_entropy
from scrimp.nn._rnn import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "linear_cross_entropy"]
