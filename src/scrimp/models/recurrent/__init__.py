"""The LSTM and GRU encoder-decoder with attention."""
