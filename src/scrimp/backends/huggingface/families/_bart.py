"""BART."""

from typing import Any

from scrimp.backends.huggingface.families._bart_like import BartLike
from scrimp.models._network import AbsolutePositions


class Bart(BartLike):
    name = "bart"
    subword_kind = "bpe"
    is_pre_norm = False
    has_embedding_norm = True
    # Every target starts with the forced `<s>`, and the real models hardly tell their first two
    # positions apart. After a few updates they would write nothing else.
    bans_forced_token_in_training = True

    def position_table(self, module: str, config: Any) -> AbsolutePositions:
        # fairseq, which trained it, numbers the positions from after the padding token's id.
        return AbsolutePositions(table=f"{module}.weight", first=2)
