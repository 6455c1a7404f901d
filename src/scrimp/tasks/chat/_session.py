"""Planning a chat run, and assembling it if it fits its budget."""

import logging
import tempfile
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from scrimp.backends.causal._answering import longest_translation
from scrimp.backends.causal._files import CausalFiles, kept_by_a_run
from scrimp.backends.causal._format import ChatFormat, Wording
from scrimp.backends.causal._loading import load_format
from scrimp.backends.causal._planning import ChatPlanner, Lengths
from scrimp.backends.causal._probe import write_probe
from scrimp.backends.causal._registration import Causal, resolve_for_causal
from scrimp.distributed._group import Ranks
from scrimp.errors import InputError
from scrimp.memory._devices import Device
from scrimp.memory._host import peak_resident_bytes
from scrimp.runs._folder import RunFolder
from scrimp.runs._progress import Progress
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun
from scrimp.tasks._protocols import Prepared
from scrimp.tasks._resuming import begin, check_ranks_agree, record
from scrimp.tasks.chat._corpus import Corpus, Counts
from scrimp.tasks.chat._opening import Opening
from scrimp.tasks.chat._task import SAMPLE_TOKENS, ChatTask, examples_per_update

_log = logging.getLogger("scrimp")


class _Read(NamedTuple):
    """What every rank knows once rank 0 has turned the examples into tokens."""

    run: ResolvedRun
    progress: Progress
    files: dict[str, bytes]
    form: ChatFormat
    corpus: Corpus | None
    counts: dict[str, Counts]
    lengths: Lengths


def plan(
    config: TrainConfig, opening: Opening | None, device: Device, ranks: Ranks
) -> dict[str, Any]:
    read = _read(config, opening, Path(tempfile.gettempdir()), ranks)
    return ChatPlanner(read.run, read.files, read.lengths, device, ranks, for_later=True).summary()


def prepare(
    config: TrainConfig, opening: Opening | None, folder: RunFolder, device: Device, ranks: Ranks
) -> Prepared:
    run, progress, files, form, corpus, counts, lengths = _read(config, opening, folder.path, ranks)
    is_new = not progress.step
    with ranks.together():
        if corpus:
            _check_same_tokens(corpus, progress, folder)
    planner = ChatPlanner(run, files, lengths, device, ranks, progress.runtime_bytes)
    with ranks.together():
        progress.runtime_bytes = planner.require_fit()

    kept = kept_by_a_run(files, has_adapter=bool(run.config.lora))
    progress.made_with = record(run, Causal(), kept)
    with ranks.together():
        if run.config.lora:
            _check_same_base(CausalFiles.find(str(run.config.init)), progress, folder)
        if corpus:
            begin(folder, run, Causal(), kept, progress)
            write_probe(folder, corpus.valid if len(corpus.valid) else corpus.train)
    _log.info("Loading the weights.")
    trainer = planner.build(form.stop_ids, progress.lexicons.get("packed"), resuming=not is_new)
    progress.lexicons["packed"] = trainer.longest_packed
    task = ChatTask(run, corpus, counts, form, trainer, progress)
    if is_new and task.can_validate:
        progress.validated_step = -1  # so that training has to beat the start
    elif is_new:
        progress.samples = task.samples()

    total = run.length.total_updates(task.per_epoch)
    facts = {
        "counts": {part: asdict(each) for part, each in counts.items()},
        "example": _shown(corpus, form),
        "vocab_size": len(form.tokenizer),
        "trained_parameters": trainer.trained_parameters,
        "saving_bytes": planner.saving_bytes(progress.step, total, task.can_validate),
    }
    return Prepared(run, task, trainer, progress, facts)


def _read(config: TrainConfig, opening: Opening | None, scratch: Path, ranks: Ranks) -> _Read:
    peak_before = peak_resident_bytes()
    sent = None
    own_files = {}
    with ranks.together():
        if opening:
            own_files = opening.model.run_files()
            sent = [opening.decided, asdict(opening.progress), list(own_files)]
    decided, saved, names = ranks.broadcast(sent)
    files = {name: ranks.broadcast_bytes(own_files.get(name, b"")) for name in names}
    progress = Progress(**saved)
    corpus = None
    with ranks.together():
        run = opening.run if opening else resolve_for_causal(replace(config, **decided))
        today = date.fromisoformat(progress.fingerprints["date"][0])
        wording = Wording(run.config.system, run.config.template is not False, today)
        form = load_format(files, str(run.config.init), wording)
        if opening and opening.survey:
            _log.info(f"Turning {opening.survey.count:,} examples into tokens.")
            corpus = Corpus(run, opening.survey, form, scratch)
    check_ranks_agree(run, ranks)

    own_counts = {part: asdict(each) for part, each in corpus.counts.items()} if corpus else {}
    counts = {part: Counts(**each) for part, each in ranks.broadcast(own_counts).items()}
    peak = peak_resident_bytes()
    # An earlier peak is not this run's doing.
    lengths = _lengths(run, counts, reading_peak=peak if peak > peak_before else 0)
    return _Read(run, progress, files, form, corpus, counts, lengths)


def _lengths(run: ResolvedRun, counts: dict[str, Counts], reading_peak: int) -> Lengths:
    if not counts:
        longest = run.text.max_len
        batch = run.batch_size.most_targets(longest)
        return Lengths(longest, longest, batch, SAMPLE_TOKENS, reading_peak)
    train = counts["train"]
    valid = counts["valid"]
    usual_batch = examples_per_update(run, train) * train.tokens // train.examples
    new_tokens = SAMPLE_TOKENS
    if run.config.prompt is not None:
        new_tokens = max(new_tokens, longest_translation(valid.longest))
    longest = max(train.longest, valid.longest)
    return Lengths(train.longest, longest, usual_batch, new_tokens, reading_peak)


def _check_same_tokens(corpus: Corpus, progress: Progress, folder: RunFolder) -> None:
    now = [f"{file.checksum:08x}" for file in (corpus.train, corpus.valid)]
    if progress.fingerprints.setdefault("tokens", now) != now:
        raise InputError(
            f"The examples give other tokens than when the run in {folder.path} began. Install the "
            "versions of transformers and tokenizers that it began with, or give another --out."
        )


def _check_same_base(base: CausalFiles, progress: Progress, folder: RunFolder) -> None:
    now = base.fingerprint()
    if progress.fingerprints.setdefault("base", now) != now:
        raise InputError(
            f"The weights of {base} changed since the run in {folder.path} began. Restore them to "
            "resume it, or give another --out to start a new one."
        )


def _shown(corpus: Corpus | None, form: ChatFormat) -> dict[str, Any] | None:
    """Return one example as stretches of text, each with whether it is trained."""
    if corpus is None or corpus.shown is None:
        return None
    origin, sequence = corpus.shown
    parts = [[form.decode(ids), is_trained] for ids, is_trained in sequence.runs()]
    return {"origin": origin, "parts": parts}
