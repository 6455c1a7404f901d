"""Putting the parts of a training run together, once it is known to fit."""

import json
from collections.abc import Callable
from dataclasses import asdict

from scrimp.errors import InputError
from scrimp.memory._devices import get_device, working_on
from scrimp.memory._workspace import workspace
from scrimp.plan._planner import Limits
from scrimp.text._batches import Batches
from scrimp.text._corpus import Corpus
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation._architectures import build_model
from scrimp.translation._config import TrainConfig, batch_size, model_spec, parallel_text
from scrimp.translation._engine import Engine
from scrimp.translation._inputs import Inputs
from scrimp.translation._lines import LineTranslator
from scrimp.translation._loop import Event, Loop
from scrimp.translation._planning import TrainingPlanner
from scrimp.translation._run_folder import Progress, RunFolder
from scrimp.translation._signals import deferred_interrupts


def plan_session(config: TrainConfig, inputs: Inputs) -> TrainingPlanner:
    device = get_device(config.device)
    with working_on(device, config.threads):
        return TrainingPlanner(config, inputs, device)


def run_session(
    config: TrainConfig,
    inputs: Inputs,
    folder: RunFolder,
    progress: Progress,
    on_event: Callable[[Event], None],
) -> tuple[str, int, int]:
    """Train, and return the limit that was reached, the peak and the budget."""
    device = get_device(config.device)
    with working_on(device, config.threads):
        planner = TrainingPlanner(config, inputs, device, progress.runtime_bytes)
        plan = planner.require_fit()
        progress.runtime_bytes = plan.parts["runtime"]
        assert inputs.vocabulary is not None  # with no room to learn it, the plan does not fit
        folder.begin(config, inputs.vocabulary, progress)
        vocabulary = Vocabulary(inputs.vocabulary, config.tokens)
        corpus = _corpus(config, inputs, vocabulary, folder)
        batches = Batches(corpus, batch_size(config), config.seed)
        device.release_cached()

        spec = model_spec(config, len(vocabulary))
        model = build_model(spec, device.torch, planner.dtype, trainable=True)
        ratio = corpus.counts.target_tokens / corpus.counts.source_tokens
        limits = Limits.for_max_len(config.max_len)
        translator = LineTranslator(Engine(model, plan, device), vocabulary, limits, ratio)
        loop = Loop(config, translator, batches, folder, progress, on_event)
        with deferred_interrupts() as stop:
            on_event(
                {
                    "event": "start",
                    "step": progress.step,
                    "seconds": progress.seconds,
                    "total_steps": loop.total,
                    "corpus": asdict(corpus.counts),
                    "vocab_size": spec.vocab_size,
                    "parameters": plan.footprint.parameters,
                    "device": str(device.torch),
                    "precision": planner.precision,
                    "budget_bytes": plan.budget_bytes,
                    "predicted_peak_bytes": plan.predicted_peak_bytes,
                }
            )
            try:
                limit = loop.run(stop)
            finally:
                workspace(device.torch).release()
    if limit is None:
        raise KeyboardInterrupt(f"The run is saved at update {progress.step}.")
    return limit, device.peak_bytes(), plan.budget_bytes


def _corpus(
    config: TrainConfig, inputs: Inputs, vocabulary: Vocabulary, folder: RunFolder
) -> Corpus:
    marks = inputs.fingerprints
    origin = json.dumps([marks["train"], marks["vocab"], config.tokens, config.max_len])
    corpus = Corpus.load(folder.corpus, origin) or Corpus.build(
        folder.corpus, origin, parallel_text(config, "train"), vocabulary, config.max_len
    )
    if not corpus.counts.pairs:
        raise InputError(
            f"No training pair is left: {corpus.counts.blank} have a blank side, and "
            f"{corpus.counts.too_long} have more tokens than --max-len {config.max_len}. "
            "Check the files, or raise --max-len."
        )
    return corpus
