"""The memory that a pretrained model's beam search takes, from its shapes alone."""

from typing import NamedTuple

from scrimp.models._network import Network, Stack

_FLOAT = 4  # bytes; a search runs in fp32, whatever the precision of the weights
# The most tensors of each width that a layer holds at once.
_HIDDEN_TENSORS = 5  # T5's GELU is written in several steps, and each has a result
_STATE_TENSORS = 8
_SCORE_TENSORS = 4
_PAIR_FLOATS = 8  # for the encoder's mask and relative positions, for each pair of tokens
_CANDIDATE_FLOATS = 16  # for ranking each candidate that a hypothesis offers


def token_floats(stack: Stack, keys: int) -> int:
    """Return the most values that a layer holds for one token that attends to `keys` keys."""
    hidden = _HIDDEN_TENSORS * stack.ffn
    states = _STATE_TENSORS * max(stack.dim, stack.attention_width)
    scores = _SCORE_TENSORS * stack.heads * keys
    return hidden + states + scores


class SearchShape(NamedTuple):
    """The size of one batch of beam search."""

    sentences: int
    source: int  # tokens in the longest
    beam: int

    def nbytes(self, network: Network, steps: int) -> int:
        """Return the least room in which every sentence can take `steps` steps."""
        busiest = max(self.encoding_bytes(network), steps * self.step_bytes(network))
        return self.fixed_bytes(network) + busiest

    def fixed_bytes(self, network: Network) -> int:
        """Return the bytes of the sources' keys and values, and of one step's results."""
        decoder = network.decoder
        keys_and_values = 2 * len(decoder.layers) * self.source * decoder.attention_width
        logits = network.head.outputs
        hypothesis = logits + token_floats(decoder, self.source) + _CANDIDATE_FLOATS * self.beam
        return _FLOAT * self.sentences * (keys_and_values + self.beam * hypothesis)

    def encoding_bytes(self, network: Network) -> int:
        """Return the bytes that the encoder takes for one sentence."""
        token = token_floats(network.encoder, self.source) + _PAIR_FLOATS * self.source
        return _FLOAT * self.source * token

    def step_bytes(self, network: Network) -> int:
        """Return what each step adds."""
        decoder = network.decoder
        layers = len(decoder.layers) + 1  # while the cache grows, one layer is there twice
        keys_and_values = 2 * layers * decoder.attention_width
        # A step adds `beam` keys. Each has three tensors of scores by head, and three of the mask.
        scores_and_masks = 3 * (decoder.heads + 1) * self.beam
        return _FLOAT * self.sentences * self.beam * (keys_and_values + scores_and_masks)
