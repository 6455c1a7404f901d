"""Checking a run's text, and reading or learning its vocabulary.

Importing this module does not import torch. A command therefore learns its vocabulary in memory
that torch will take later, and that phase adds nothing to its peak.
"""

import logging
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from scrimp.backends._inputs import Inputs, Learning
from scrimp.memory import _host
from scrimp.memory._allocator import trim_heap, tune_allocator
from scrimp.memory._sizes import MIB, budget_bytes
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._learning import (
    SAMPLE_CHARS,
    count_words,
    counting_bytes,
    learn_vocabulary,
    learning_bytes,
)
from scrimp.text._reading import line_bytes
from scrimp.text._sources import TextFile
from scrimp.text._survey import Survey, survey
from scrimp.text._vocabulary import Vocabulary

_log = logging.getLogger("scrimp")
_MOST_EXAMPLES = 8
_LONGEST_SUBWORD = 32  # characters, on average over a line
_SMALLEST_RUNTIME = 220 * MIB  # no run is smaller than Python with torch
# Caches the last vocabulary, so that a retry after a refused budget need not learn it again.
_learned: dict[tuple[object, ...], bytes] = {}


def examine(run: ResolvedRun, saved_vocab: Path | None = None, *, learn: bool = True) -> Inputs:
    """Check the run's text in one pass, and read or, with `learn`, learn its vocabulary."""
    config = run.config
    text = run.text
    objectives = run.objectives
    files = run.files.by_setting
    if config.train or config.mono:
        objectives.validation()
        for name in objectives.unused:
            _log.warning(f"No objective reads the {name} text. Add it to a --*-directions flag.")
    given = Path(config.vocab) if config.vocab else saved_vocab
    if learn and config.init and not given:
        parent = RunFolder(Path(config.init))
        parent.model_metadata()
        given = parent.vocab
    vocabulary = Vocabulary.read_model(given) if given else None
    tune_allocator()
    start = _host.resident_bytes()
    after_torch = "torch" in sys.modules
    n_files = max(1, len(files["train"]) + len(files["mono"]))
    share = SAMPLE_CHARS // n_files if learn and not given else 0
    held_out = run.files.valid.survey()
    pairs = run.files.train.survey(share)
    columns = (file.as_one_column(run.files.reading) for file in files["mono"])
    mono = [survey([file], config.encoding, share)[0] for file in columns]
    surveys = pairs + mono
    references = [found.longest for found in (held_out[1::2] if objectives.one_way else held_out)]
    holdouts = objectives.holdouts.values()
    references += [len(side) for holdout in holdouts for pair in holdout for side in pair]
    if not references:  # round trips score against lines within --max-len
        references = [min(found.longest, _LONGEST_SUBWORD * text.max_len) for found in mono]
    vectors = run.vectors
    vector_marks = [vectors.fingerprint()] if vectors else []

    key = (
        text.tokens,
        text.vocab_size,
        run.files.reading.rules,
        *(found.fingerprint for found in surveys),
    )
    vocabulary = vocabulary or _learned.get(key)
    added = [0, 0]
    if learn and surveys and vocabulary is None:
        vocabulary, added = _learn(run, [x for found in surveys for x in found.sample], start)
        if vocabulary:
            _learned.clear()
            _learned[key] = vocabulary
    size = len(Vocabulary(vocabulary, text.tokens)) if vocabulary else text.vocab_size
    if vocabulary and not given and size < text.vocab_size and text.tokens != "char":
        _log.info(f"The text allows {size:,} subwords of --vocab-size {text.vocab_size:,}.")
    trim_heap()
    return Inputs(
        vocab_size=size,
        vocabulary=vocabulary,
        fingerprints={
            "train": [found.fingerprint for found in pairs],
            "mono": [found.fingerprint for found in mono],
            "pretrained_emb": vector_marks,
            "valid": [found.fingerprint for found in held_out],
            "vocab": [f"{zlib.crc32(vocabulary or b''):08x}"],
        },
        lines=sum(found.lines for found in pairs[::2] + mono) or None,
        building_bytes=max((found.held_bytes for found in surveys), default=0),
        reading_bytes=max(
            [0, *(found.held_bytes for found in held_out)]
            + [line_bytes(found.longest) for found in surveys]
        )
        + sum(holdout.held_bytes() for holdout in holdouts),
        examples=_examples(files, pairs, mono),
        longest_reference=max(references, default=0),
        learning=Learning(start, added[0], added[1], after_torch),
    )


def _examples(
    files: dict[str, Sequence[TextFile]], pairs: list[Survey], mono: list[Survey]
) -> list[tuple[str, int, list[str]]]:
    """Return the first and last example of each text. The last reveals misaligned sides."""
    texts = [*zip(pairs[::2], pairs[1::2], strict=True), *([found] for found in mono)]
    return [
        (str(file.path), shown[0][0], [line for _, line in shown])
        for file, sides in zip([*files["train"][::2], *files["mono"]], texts, strict=True)
        for shown in dict.fromkeys(zip(*(side.shown for side in sides), strict=True))
    ][:_MOST_EXAMPLES]


def _learn(run: ResolvedRun, sample: list[str], start: int) -> tuple[bytes | None, list[int]]:
    """Learn the vocabulary if the budget allows.

    Return it (or None), and the bytes needed to learn a vocabulary of full and of half size.
    """
    config = run.config
    text = run.text
    recipe = text.tokens, text.vocab_size, run.files.reading.rules
    can_count = _has_room(config, start + counting_bytes(sample))
    words = count_words(sample, *recipe) if can_count else None
    added = [learning_bytes(sample, words, text.tokens, text.vocab_size // n) for n in (1, 2)]
    if words is None or not _has_room(config, start + added[0]):
        return None, added
    return learn_vocabulary(words, *recipe), added


def _has_room(config: TrainConfig, host_bytes: int) -> bool:
    if host_bytes <= max(_SMALLEST_RUNTIME, budget_bytes(config.memory, _host.available_bytes)):
        return True
    from scrimp.memory._devices import get_device

    return not get_device(config.device).is_host  # a GPU's budget does not cover the host
