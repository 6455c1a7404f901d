"""All that scrimp has to know about a family of models, with the usual answers.

`settings` is a model's config.json. `config` is transformers' object for it, which also has the
defaults. `tokenizer` is transformers' tokenizer.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface.families._editor import Editor, NewTokens
from scrimp.models._network import Network

Settings = dict[str, Any]
TokenizerLoader = Callable[[Files], Any]
# The subwords that spell, a byte at a time, a character that has no subword of its own.
BYTE_SUBWORDS = {f"<0x{byte:02X}>" for byte in range(256)}


class CodeForm(NamedTuple):
    """How a family writes a language's code as a token."""

    pattern: str
    template: str
    example: str

    def matches(self, token: str) -> bool:
        return bool(re.fullmatch(self.pattern, token))


class PieceModels(NamedTuple):
    """The SentencePiece files of a tokenizer that has no tokenizer.json, and how it uses them."""

    source: str
    target: str
    decoding: str
    leading_code: str | None = None  # a pattern for one token at the start of a text
    unmarks_foreign_pieces: bool = False  # those that the model for decoding lacks keep their ▁


class SizeKeys(NamedTuple):
    """The keys under which config.json has a model's sizes."""

    encoder_layers: str
    decoder_layers: str
    ffn: str
    heads: str


class Family(ABC):
    name: str  # model_type in config.json
    size_keys: SizeKeys
    dropout_key: str
    subword_kind: str  # as --tokens names it
    learning_rate: float  # the default for fine-tuning all weights
    lora_learning_rate: float
    needs_task_prefix = False  # a pretrained model has to be told that it should translate
    starts_from_padding = False  # and not from the end token, unless its config names a token
    bans_forced_token_in_training = False
    has_target_tokenizer = False
    has_source_codes = True  # if it has codes at all, a source has that of its own language

    # The model

    @abstractmethod
    def network(self, config: Any) -> Network:
        """Describe the model that transformers makes of `config`."""

    @abstractmethod
    def positions(self, settings: Settings) -> int | None:
        """Return the most tokens in a sentence, or None if positions are relative."""

    def is_head_tied(self, settings: Settings) -> bool:
        """Return whether config.json says for sure that the head is the decoder's embedding."""
        return bool(settings.get("tie_word_embeddings", True))

    def shares_embeddings(self, config: Any) -> bool:
        """Return whether the encoder and the decoder have one embedding."""
        return True

    def target_rows(self, config: Any) -> int:
        """Return the number of tokens that the decoder has rows for."""
        return int(config.vocab_size)

    def is_computed(self, weight: str) -> bool:
        """Return whether transformers computes this weight, so that the files may lack it."""
        return False

    def untrained_token(self, settings: Settings) -> int | None:
        """Return a token that the model was never trained on, and so must never write."""
        return None

    # The tokenizer

    def corrected(self, files: Files, load: TokenizerLoader) -> Files:
        """Rewrite the tokenizer's files if transformers 5 would misread them."""
        return files

    def decodable(self, tokenizer: Any, ids: Sequence[int]) -> list[int]:
        """Leave out the ids on which `tokenizer.decode` would fail."""
        return list(ids)

    def target_vocabulary(self, tokenizer: Any) -> dict[str, int] | None:
        """Return the ids of the targets' tokens, if they are not those of the sources'."""
        return None

    def piece_models(self, tokenizer: Any) -> PieceModels | None:
        """Describe a tokenizer that is not from the `tokenizers` library, if that can be done."""
        return None

    def extend_slow_tokenizer(self, editor: "Editor") -> "NewTokens":
        """Add codes and characters to a tokenizer that has no tokenizer.json."""
        return editor.extend_with_added_tokens()

    # Language codes

    def code_form(self, tokenizer: Any) -> CodeForm | None:
        """Return the form of the language codes, or None if the family has none."""
        return None

    def possible_codes(self, tokenizer: Any) -> dict[str, int]:
        """Return the ids of the tokens among which the language codes are."""
        return dict(tokenizer.get_added_vocab())

    def stated_languages(self, tokenizer: Any) -> tuple[str, str]:
        """Return what the files say that the model reads and writes, which may be no language."""
        return "", ""

    def has_target_code(self, prefix: str) -> bool:
        """Return whether a source that starts with `prefix` has chosen its target language."""
        return False

    def ends_with_code(self, tokenizer: Any, *, target: bool) -> bool:
        """Return whether a sentence has its code after the end token, and not at its start."""
        return False

    def starts_from_code(self, tokenizer: Any) -> bool:
        """Return whether the decoder's start token is the code of the target language."""
        return False

    def exported_language(self, tokenizer: Any, code: str) -> str | None:
        """Return what tokenizer_config.json calls a code, or None if it would not load with it."""
        return code
