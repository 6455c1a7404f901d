"""A tokenizer for a packed export, with the check that it does what transformers' does."""

import random
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from scrimp.backends.huggingface._files import Files, as_json
from scrimp.backends.huggingface.families._family import PieceModels
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.backends.packed._folder import FAST_SUBWORDS, PIECE_IDS
from scrimp.backends.packed._text import PackedTokenizer
from scrimp.errors import InputError

# For each token, in the second tokenizer and its JSON. A unigram model's tree takes the most.
COPY_BYTES = 1600
_TOKENS_IN_A_TRIAL = 24
_SPACED_MARKS = "a . b , c ? d ! e 's f n't"
# Text that a vocabulary's own subwords do not make: spaces, marks, markup, and other scripts.
_TRIALS = (
    _SPACED_MARKS,
    " Two  spaces,\ta tab, a no-break\u00a0space and a zero\u200bwidth one. ",
    "Press <b>Save</b> for {count} of %s at 3.5% & $1,000.50 (or \u201cnot\u201d\u2026)",
    ">>fra<< A code first, then </s> <s> <unk> <pad> <extra_id_0> __fr__ fra_Latn fr_XX",
    "\ufb01n\u00e9 e\u0301 \uff21\uff11 \u00bd \u2581 \U0001f600 \u041f\u0451\u0441",
    "\u72ac\u304c\u8d70\u308b\u3002\uac1c \u0643\u0644\u0628 \u0915\u0941 \u0e2b\u0e21\u0e32",
)


def packed_tokenizer(tokenizer: PretrainedTokenizer) -> tuple[dict[str, Any], Files]:
    """Return the manifest's settings for the text, and the files that they name."""
    theirs = tokenizer.theirs
    models = None
    if theirs.is_fast:
        files = {FAST_SUBWORDS: theirs.backend_tokenizer.to_str().encode()}
    else:
        models = tokenizer.family.piece_models(theirs)
        if models is None:
            raise _cannot_be_packed(tokenizer, "it uses neither tokenizers nor SentencePiece alone")
        files = _piece_files(tokenizer, models)
    settings = {
        "prefix": tokenizer.prefix,
        "conventions": asdict(tokenizer.conventions),
        "trained_codes": tokenizer.trained_codes,
        "closes_up": _closes_up(tokenizer),
        "pieces": models._asdict() if models else None,
    }
    _require_the_same(tokenizer, PackedTokenizer(settings, files.__getitem__, tokenizer.name))
    return settings, files


def _piece_files(tokenizer: PretrainedTokenizer, models: PieceModels) -> Files:
    theirs = tokenizer.theirs
    source = tokenizer.vocabulary(target=False)
    target = tokenizer.vocabulary(target=True)
    rows = range(tokenizer.conventions.target_rows)
    undecodable = set(rows) - set(tokenizer.family.decodable(theirs, rows))
    ids = {
        "source": source,
        "target": None if target == source else target,
        "unknown": str(theirs.unk_token),
        "silent": sorted({*theirs.all_special_ids, *undecodable}),
        "words": {} if tokenizer.splits_special_tokens else theirs.get_added_vocab(),
    }
    files = {name: tokenizer.files()[name] for name in (models.source, models.target)}
    return files | {PIECE_IDS: as_json(ids, indent=None)}


def _closes_up(tokenizer: PretrainedTokenizer) -> bool:
    """Its setting does not tell, since transformers ignores that for some kinds of subword."""
    theirs = tokenizer.theirs
    if not theirs.clean_up_tokenization_spaces:
        return False
    return any(
        theirs.decode(ids, skip_special_tokens=True)
        != theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for ids in (tokenizer.family.decodable(theirs, each) for each in _trial_ids(tokenizer))
    )


def _require_the_same(theirs: PretrainedTokenizer, ours: PackedTokenizer) -> None:
    added = [f"a{word}b {word} c" for word in theirs.theirs.get_added_vocab()]
    for text in *_TRIALS, theirs.prefix, *added:
        _require_the_same_ids(theirs, ours, text)
    for ids in _trial_ids(theirs):
        text = theirs.decode(ids)
        if ours.decode(ids) != text:
            raise _cannot_be_packed(theirs, f"it would write {ours.decode(ids)!r} for {text!r}")
        _require_the_same_ids(theirs, ours, text)


def _require_the_same_ids(theirs: PretrainedTokenizer, ours: PackedTokenizer, text: str) -> None:
    for target in False, True:
        if ours.split([text], target=target) != theirs.split([text], target=target):
            raise _cannot_be_packed(theirs, f"it would give other ids for {text!r}")


def _trial_ids(tokenizer: PretrainedTokenizer) -> Iterator[list[int]]:
    """Yield the ids of the trial texts, and then every token that the model can write, shuffled."""
    yield from tokenizer.split(list(_TRIALS), target=True)
    ids = list(range(tokenizer.conventions.target_rows))
    random.Random(0).shuffle(ids)
    for start in range(0, len(ids), _TOKENS_IN_A_TRIAL):
        yield ids[start : start + _TOKENS_IN_A_TRIAL]


def _cannot_be_packed(tokenizer: PretrainedTokenizer, reason: str) -> InputError:
    return InputError(
        f"The tokenizer of {tokenizer.name} cannot run without transformers: {reason}. "
        "Use --format huggingface."
    )
