"""Marian, the family of the OPUS-MT models."""

from collections.abc import Sequence
from typing import Any

from scrimp.backends.huggingface.families._bart_like import BartLike
from scrimp.backends.huggingface.families._editor import Editor, NewTokens
from scrimp.backends.huggingface.families._family import CodeForm, PieceModels, Settings
from scrimp.models._network import AbsolutePositions

_CODES = CodeForm(pattern=r">>[\w-]+<<", template=">>{}<<", example="myv")


class Marian(BartLike):
    name = "marian"
    subword_kind = "unigram"
    is_pre_norm = False
    has_embedding_norm = False
    starts_from_padding = True
    has_target_tokenizer = True
    has_source_codes = False  # a source starts with the code of its target

    def position_table(self, module: str, config: Any) -> AbsolutePositions:
        return AbsolutePositions(table=f"{module}.weight")

    def shares_embeddings(self, config: Any) -> bool:
        return bool(config.share_encoder_decoder_embeddings)

    def target_rows(self, config: Any) -> int:
        if self.shares_embeddings(config):
            return int(config.vocab_size)
        return int(config.decoder_vocab_size)

    def is_computed(self, weight: str) -> bool:
        return ".embed_positions." in weight  # sinusoids

    def untrained_token(self, settings: Settings) -> int | None:
        # Marian itself has no padding token. Converting added it, with an untrained logit that can
        # be the largest by far.
        return settings.get("pad_token_id")

    def decodable(self, tokenizer: Any, ids: Sequence[int]) -> list[int]:
        # The embedding may have spare rows, for which the tokenizer has no token.
        return [
            index
            for index in ids
            if index in tokenizer.decoder or index in tokenizer.added_tokens_decoder
        ]

    def target_vocabulary(self, tokenizer: Any) -> dict[str, int] | None:
        if getattr(tokenizer, "separate_vocabs", False):
            return dict(tokenizer.target_encoder)
        return None

    def piece_models(self, tokenizer: Any) -> PieceModels:
        return PieceModels(
            source="source.spm",
            target="target.spm",
            decoding="target.spm" if tokenizer.separate_vocabs else "source.spm",
            leading_code="(?s)>>.*?<<",
            unmarks_foreign_pieces=True,
        )

    def extend_slow_tokenizer(self, editor: "Editor") -> "NewTokens":
        source = [*editor.codes, *editor.extend_subwords("source.spm", editor.sources())]
        target = editor.extend_subwords("target.spm", editor.targets())
        if editor.tokenizer.theirs.separate_vocabs:
            new_in_source = editor.extend_vocabulary("vocab.json", source, target=False)
            new_in_target = editor.extend_vocabulary("target_vocab.json", target, target=True)
            return new_in_source, new_in_target
        new = editor.extend_vocabulary("vocab.json", source + target, target=False)
        return new, new

    def code_form(self, tokenizer: Any) -> CodeForm:
        return _CODES

    def possible_codes(self, tokenizer: Any) -> dict[str, int]:
        return dict(tokenizer.get_vocab())  # they are ordinary tokens

    def stated_languages(self, tokenizer: Any) -> tuple[str, str]:
        source = getattr(tokenizer, "source_lang", "")
        target = getattr(tokenizer, "target_lang", "")
        return str(source), str(target)

    def has_target_code(self, prefix: str) -> bool:
        return prefix.startswith(">>")
