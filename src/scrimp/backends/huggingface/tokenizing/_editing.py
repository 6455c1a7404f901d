"""Adding tokens to each kind of tokenizer file, after every id that the tokenizer has."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import sentencepiece

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, as_json, json_in
from scrimp.backends.huggingface._hub_model import require_package
from scrimp.backends.huggingface.families._editor import NewTokens, Numbered
from scrimp.backends.huggingface.families._special_tokens import (
    OLDER_SPECIAL_TOKENS,
    SPECIAL_TOKENS,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.settings._objectives import Objectives
from scrimp.text._tokenizer import stretches

_FLAGS = "lstrip", "rstrip", "single_word", "normalized"  # of an added token


class VocabularyEditor:
    """Adds `codes`, and the characters that the training text needs, to a copy of the files."""

    def __init__(
        self, tokenizer: PretrainedTokenizer, codes: list[str], objectives: Objectives
    ) -> None:
        self.tokenizer = tokenizer
        self.codes = codes
        self.files = dict(tokenizer.files())
        self._objectives = objectives

    def sources(self) -> Iterator[str]:
        return self._texts(side=0)

    def targets(self) -> Iterator[str]:
        return self._texts(side=1)

    def extend_tokenizer_json(self) -> NewTokens:
        """Extend a tokenizer of the tokenizers library."""
        backend = self.tokenizer.theirs.backend_tokenizer
        characters = set[str]()
        for text in chain(self.sources(), self.targets()):
            if backend.normalizer:
                text = backend.normalizer.normalize_str(text)
            characters.update(*(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)))
        new = _numbered([*self.codes, *sorted(characters)], self.tokenizer.vocabulary(target=False))
        if not new:
            return new, new

        saved = json.loads(backend.to_str())
        # Added tokens are numbered after the model's own, so they join those to keep their ids.
        added = {token["content"]: token["id"] for token in saved["added_tokens"]}
        _join(saved["model"]["vocab"], added | new)
        for code in self.codes:
            saved["added_tokens"].append({"id": new[code], **_added(code, special=True)})
        self.files["tokenizer.json"] = as_json(saved, None)
        for stale in "spiece.model", "sentencepiece.bpe.model", "vocab.json", "merges.txt":
            self.files.pop(stale, None)
        self._declare({code: new[code] for code in self.codes})
        return new, new

    def extend_with_added_tokens(self) -> NewTokens:
        """Extend a SentencePiece tokenizer, and leave its vocab.json as it is.

        M2M100's numbers its codes from the size of that file, so the file cannot grow.
        """
        texts = chain(self.sources(), self.targets())
        subwords = self.extend_subwords("sentencepiece.bpe.model", texts)
        new = _numbered([*self.codes, *subwords], self.tokenizer.vocabulary(target=False))
        # Otherwise a word would be cut at each added character.
        self._declare(new, split_special_tokens=True)
        return new, new

    def extend_subwords(self, name: str, texts: Iterable[str]) -> list[str]:
        """Add missing characters to a SentencePiece model, and return all that the texts use."""
        require_package("google.protobuf", "--add-language")
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        processor = sentencepiece.SentencePieceProcessor(model_proto=self.files[name])
        used = {piece for text in texts for piece in processor.encode(text, out_type=str)}
        unknown = {piece for piece in used if processor[piece] == processor.unk_id()}
        characters = {character for piece in unknown for character in piece}
        model = ModelProto.FromString(self.files[name])
        rarest = min(piece.score for piece in model.pieces)
        for character in sorted(characters):
            if processor[character] == processor.unk_id():
                model.pieces.add(piece=character, score=rarest)
        self.files[name] = model.SerializeToString()
        return sorted((used - unknown) | characters)

    def extend_vocabulary(self, name: str, tokens: list[str], *, target: bool) -> Numbered:
        """Rewrite a JSON file of one side's ids, and return those of `tokens` that are new."""
        vocabulary = self.tokenizer.vocabulary(target=target)
        new = _numbered(tokens, vocabulary)
        self.files[name] = as_json(vocabulary | new)
        return new

    def _texts(self, side: int) -> Iterator[str]:
        for route in self._objectives.texts:
            for pair in self._objectives.text(route):
                yield from stretches(pair[side])

    def _declare(self, new: Numbered, **settings: bool) -> None:
        """List added tokens in tokenizer_config.json, which then replaces the older lists."""
        theirs = self.tokenizer.theirs
        listed = {}
        for index, token in theirs.added_tokens_decoder.items():
            flags = {flag: getattr(token, flag) for flag in _FLAGS}
            listed[index] = _added(token.content, token.special) | flags
        for text, index in new.items():
            listed[index] = _added(text, special=text in self.codes)

        config = json_in(self.files, TOKENIZER_CONFIG)
        config["added_tokens_decoder"] = listed
        config["tokenizer_class"] = type(theirs).__name__
        config |= settings
        for role, token in theirs.special_tokens_map.items():
            if isinstance(token, str):
                config[role] = str(token)
        if self.codes:
            config.pop(OLDER_SPECIAL_TOKENS, None)
            config[SPECIAL_TOKENS] = [*map(str, theirs.extra_special_tokens), *self.codes]
        self.files[TOKENIZER_CONFIG] = as_json(config)
        for stale in "added_tokens.json", "special_tokens_map.json":
            self.files.pop(stale, None)


def _numbered(tokens: Iterable[str], vocabulary: Numbered) -> Numbered:
    new = [token for token in dict.fromkeys(tokens) if token not in vocabulary]
    return {token: index for index, token in enumerate(new, 1 + max(vocabulary.values()))}


def _join(vocabulary: Numbered | list[list[Any]], tokens: Numbered) -> None:
    """Add tokens to the ids of a BPE model, or to a unigram model's list of scored subwords."""
    if isinstance(vocabulary, dict):
        vocabulary |= tokens
        return
    rarest = min(score for _, score in vocabulary)
    late = sorted((index, token) for token, index in tokens.items() if index >= len(vocabulary))
    vocabulary += ([token, rarest] for _, token in late)


def _added(token: str, special: bool) -> dict[str, Any]:
    return {"content": token, "special": special, **dict.fromkeys(_FLAGS, False)}
