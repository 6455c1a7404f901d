"""`--add-language`: new codes and characters for a tokenizer, after every id that it has."""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sentencepiece

from scrimp.backends.huggingface._pretrained import Files, as_json, require_package
from scrimp.backends.huggingface.tokenizing._languages import (
    MARIAN,
    bare,
    is_same_language,
    matching,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import InputError, ScrimpError
from scrimp.settings._objectives import Objectives
from scrimp.text._sources import UNNAMED
from scrimp.text._tokenizer import stretches

_log = logging.getLogger("scrimp")
_FLAGS = "lstrip", "rstrip", "single_word", "normalized"


class Extension(NamedTuple):
    """A model's small files, and the id of each token that is new on each side."""

    files: Files
    source: dict[str, int]
    target: dict[str, int]

    def check(self, tokenizer: PretrainedTokenizer) -> None:
        """Make sure that transformers has read the new files as they were meant."""
        for is_target, tokens in enumerate([self.source, self.target]):
            if (
                tokens
                and not tokens.items() <= tokenizer.vocabulary(target=bool(is_target)).items()
            ):
                raise ScrimpError(
                    f"{type(tokenizer.theirs).__name__} did not keep the tokens that were added. "
                    "Train without --add-language."
                )


def extended(tokenizer: PretrainedTokenizer, names: str, objectives: Objectives) -> Extension:
    """Add the codes in `names`, and the characters of the training text that are missing."""
    languages = {language for route in objectives.texts for language in route}
    asked = (name.strip() for name in names.split(",") if name.strip())
    codes = list(dict.fromkeys(c for name in asked for c in _new_code(tokenizer, name, languages)))

    def lines(side: int) -> Iterator[str]:
        pairs = (pair for route in objectives.texts for pair in objectives.text(route))
        return (text for pair in pairs for text in stretches(pair[side]))

    files, theirs = dict(tokenizer.files()), tokenizer.theirs
    if theirs.is_fast:
        source = target = _extend_json(files, tokenizer, codes, [lines(0), lines(1)])
    elif tokenizer.form is MARIAN:
        source, target = _extend_marian(files, tokenizer, codes, [lines(0), lines(1)])
    else:
        source = target = _extend_m2m100(files, tokenizer, codes, [lines(0), lines(1)])
    config = json.loads(files["config.json"])
    for key, new in ("vocab_size", source), ("decoder_vocab_size", target):
        if rows := getattr(tokenizer.config, key, None):
            config[key] = max(rows, 1 + max(new.values(), default=0))
    files["config.json"] = as_json(config)
    characters = len({*source, *target} - {*codes})
    _log.info(f"The vocabulary gains {', '.join([*codes, f'{characters:,} characters'])}.")
    return Extension(files, source, target)


def _new_code(tokenizer: PretrainedTokenizer, name: str, languages: set[str]) -> list[str]:
    """Return the token to add for a language, unless the model has one or uses none."""
    if not any(is_same_language(each, name) for each in languages) and languages != {*UNNAMED}:
        raise InputError(
            f"--add-language has {name!r}, but the text is in {', '.join(sorted(languages))}. "
            f"Correct it, or name the file like {name}:FILE."
        )
    if not (form := tokenizer.codes and tokenizer.form):
        return []
    token = form.template.format(bare(name))
    if token in tokenizer.codes or (not form.matches(token) and matching(name, tokenizer.codes)):
        return []
    if not form.matches(token):
        raise InputError(
            f"{tokenizer.name} writes a code like {form.example}, which {name!r} is not. "
            "Correct --add-language."
        )
    is_known = "_" not in bare(name) and matching(name, tokenizer.codes)
    return [] if is_known else [token]


def _numbered(tokens: Iterable[str], vocabulary: dict[str, int]) -> dict[str, int]:
    new = [token for token in dict.fromkeys(tokens) if token not in vocabulary]
    return {token: index for index, token in enumerate(new, 1 + max(vocabulary.values()))}


def _extend_json(
    files: Files, tokenizer: PretrainedTokenizer, codes: list[str], sides: list[Iterator[str]]
) -> dict[str, int]:
    """Extend a tokenizer of the tokenizers library: NLLB's, mBART's, BART's or T5's."""
    backend, characters = tokenizer.theirs.backend_tokenizer, set[str]()
    for text in (text for side in sides for text in side):
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        characters.update(*(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)))
    if not (new := _numbered([*codes, *sorted(characters)], tokenizer.vocabulary(target=False))):
        return new
    saved = json.loads(backend.to_str())
    vocabulary = saved["model"]["vocab"]
    # Added tokens are numbered after the model's own, so they must join those to keep their ids.
    joining = {token["content"]: token["id"] for token in saved["added_tokens"]} | new
    if isinstance(vocabulary, dict):
        vocabulary |= joining
    else:
        rarest = min(score for _, score in vocabulary)
        late = sorted(
            (index, token) for token, index in joining.items() if index >= len(vocabulary)
        )
        vocabulary += ([token, rarest] for _, token in late)
    saved["added_tokens"] += ({"id": new[code], **_added(code, special=True)} for code in codes)
    files["tokenizer.json"] = as_json(saved, None)
    for stale in "spiece.model", "sentencepiece.bpe.model", "vocab.json", "merges.txt":
        files.pop(stale, None)
    _declare(files, tokenizer, {code: new[code] for code in codes}, codes)
    return new


def _extend_marian(
    files: Files, tokenizer: PretrainedTokenizer, codes: list[str], sides: list[Iterator[str]]
) -> tuple[dict[str, int], dict[str, int]]:
    source = [*codes, *_extend_subwords(files, "source.spm", sides[:1])]
    target = _extend_subwords(files, "target.spm", sides[1:])

    def extend(name: str, tokens: list[str], is_target: bool) -> dict[str, int]:
        new = _numbered(tokens, vocabulary := tokenizer.vocabulary(target=is_target))
        files[name] = as_json(vocabulary | new)
        return new

    if tokenizer.theirs.separate_vocabs:
        return extend("vocab.json", source, False), extend("target_vocab.json", target, True)
    return (new := extend("vocab.json", source + target, False)), new


def _extend_m2m100(
    files: Files, tokenizer: PretrainedTokenizer, codes: list[str], sides: list[Iterator[str]]
) -> dict[str, int]:
    """M2M100 numbers its codes from the size of vocab.json, so that file cannot grow."""
    subwords = _extend_subwords(files, "sentencepiece.bpe.model", sides)
    new = _numbered([*codes, *subwords], tokenizer.vocabulary(target=False))
    # Otherwise a word would be cut at each added character.
    _declare(files, tokenizer, new, codes, split_special_tokens=True)
    return new


def _extend_subwords(files: Files, name: str, sides: list[Iterator[str]]) -> list[str]:
    """Add missing characters to a SentencePiece model, and return all that the text uses."""
    require_package("google.protobuf", "--add-language")
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    processor = sentencepiece.SentencePieceProcessor(model_proto=files[name])
    used = {
        piece for side in sides for text in side for piece in processor.encode(text, out_type=str)
    }
    unknown = {piece for piece in used if processor[piece] == processor.unk_id()}
    characters = {character for piece in unknown for character in piece}
    model = ModelProto.FromString(files[name])
    rarest = min(piece.score for piece in model.pieces)
    for character in sorted(c for c in characters if processor[c] == processor.unk_id()):
        model.pieces.add(piece=character, score=rarest)
    files[name] = model.SerializeToString()
    return sorted((used - unknown) | characters)


def _declare(
    files: Files,
    tokenizer: PretrainedTokenizer,
    new: dict[str, int],
    codes: list[str],
    **more: bool,
) -> None:
    """List added tokens in tokenizer_config.json, which then replaces the older lists of them."""
    theirs, config = tokenizer.theirs, json.loads(files.get("tokenizer_config.json", "{}"))
    listed = {
        index: _added(token.content, token.special) | {f: getattr(token, f) for f in _FLAGS}
        for index, token in theirs.added_tokens_decoder.items()
    }
    listed |= {index: _added(token, token in codes) for token, index in new.items()}
    config |= {"added_tokens_decoder": listed, "tokenizer_class": type(theirs).__name__, **more}
    config |= {
        name: str(token)
        for name, token in theirs.special_tokens_map.items()
        if isinstance(token, str)
    }
    if codes:
        config.pop("additional_special_tokens", None)
        config["extra_special_tokens"] = [*map(str, theirs.extra_special_tokens), *codes]
    files["tokenizer_config.json"] = as_json(config)
    for stale in "added_tokens.json", "special_tokens_map.json":
        files.pop(stale, None)


def _added(token: str, special: bool) -> dict[str, Any]:
    return {"content": token, "special": special, **dict.fromkeys(_FLAGS, False)}
