"""Putting the parts of a training run together, once it is known to fit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from scrimp.distributed._group import Ranks
from scrimp.distributed._joining import joined
from scrimp.distributed._launch import even_split, launch
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._devices import Device, get_device, working_on
from scrimp.memory._workspace import workspace
from scrimp.models._architectures import build_model
from scrimp.models._spec import Spec
from scrimp.ops._weights import Weights
from scrimp.optim._optimizer import Optimizer
from scrimp.optim._rule import FlatParameters
from scrimp.sparse._shard import Shard
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation.backends.native._engine import Engine
from scrimp.translation.backends.native._initialising import start_weights
from scrimp.translation.backends.native._planning import TrainingPlanner
from scrimp.translation.config._config import (
    TrainConfig,
)
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.inference._lines import LineTranslator
from scrimp.translation.preprocess._texts import Texts
from scrimp.translation.run._folder import RunFolder
from scrimp.translation.run._reporting import write_report
from scrimp.translation.training._data_loader import DataLoader
from scrimp.translation.training._loop import Event, Loop
from scrimp.translation.training._opening import Opening, broadcast_opening
from scrimp.translation.training._result import TrainResult
from scrimp.translation.training._signals import deferred_interrupts
from scrimp.translation.training._validation import Validation

Found = Opening | ScrimpError | None  # by the leader; None on the other ranks

_log = logging.getLogger("scrimp")


def plan_session(config: TrainConfig, found: Found) -> dict[str, Any]:
    with _working(config) as (device, ranks):
        opening = broadcast_opening(config, found, ranks)
        return TrainingPlanner(opening.run, opening.inputs, device, ranks, for_later=True).summary()


def run_session(
    config: TrainConfig, found: Found, folder: RunFolder, on_event: Callable[[Event], None]
) -> TrainResult:
    with _working(config) as (device, ranks):
        opening = broadcast_opening(config, found, ranks)
        run, config = opening.run, opening.run.config
        inputs, progress = opening.inputs, opening.progress
        planner = TrainingPlanner(run, inputs, device, ranks, progress.runtime_bytes)
        with ranks.together():
            plan = planner.require_fit()
        progress.runtime_bytes = plan.parts["runtime"]
        assert inputs.vocabulary is not None  # with no room to learn it, the plan does not fit
        vocabulary, texts = Vocabulary(inputs.vocabulary, config.tokens), None
        with ranks.together():
            if ranks.is_rank_zero:
                folder.begin(run, inputs.vocabulary, progress)
                texts = Texts(run, inputs, vocabulary, folder.corpus)
        if config.word_swap and not progress.step:
            progress.lexicons = ranks.broadcast(texts and texts.lexicons())
        loader = DataLoader(run, texts, progress.lexicons, vocabulary, ranks)
        device.release_cached()

        spec = run.spec(len(vocabulary))
        shards = _shards(run, spec, device, ranks)
        model = build_model(spec, device.torch, planner.dtype, trainable=True, shards=shards)
        if not progress.step:
            start_weights(model, run, vocabulary, progress.lexicons, ranks)
        with ranks.together():
            optimizer = _optimizer(config, model.weights, planner, ranks)
        engine = Engine(model, plan, device, ranks)
        translator = LineTranslator(engine, vocabulary, run.limits, loader.length_ratio)
        validation = Validation(run.objectives, texts, translator)
        loop = Loop(run, engine, optimizer, loader, validation, folder, progress, on_event)
        with ranks.together():
            if ranks.is_rank_zero and loop.total:
                run.objectives.check_active(loop.total)
        texts_read = {name: asdict(counts) for name, counts in loader.counts.items()}
        with deferred_interrupts() as stop:
            on_event(
                {
                    "event": "start",
                    "step": progress.step,
                    "seconds": progress.seconds,
                    "total_steps": loop.total,
                    "corpus": next(iter(texts_read.values())),
                    "texts": texts_read,
                    "examples": inputs.examples,
                    "vocab_size": spec.vocab_size,
                    "parameters": plan.footprint.parameters,
                    "device": str(device.torch),
                    "ranks": ranks.size,
                    "precision": planner.precision,
                    "streams": plan.offloads,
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
    if ranks.is_rank_zero:
        try:
            write_report(folder, progress)
        except InputError as error:  # no reason to fail a run that is trained and saved
            _log.warning(f"No report was written. {error}")
    peak, budget = device.peak_bytes(), plan.budget_bytes
    return TrainResult(folder.path, progress.step, limit, progress.best, peak, budget)


@contextmanager
def _working(config: TrainConfig) -> Iterator[tuple[Device, Ranks]]:
    if ":" in config.device and launch().local_size > 1:
        raise InputError(
            f"--device {config.device} would put every rank of this machine on one card. "
            "Pass --device cuda, and choose the cards with CUDA_VISIBLE_DEVICES."
        )
    device = get_device(config.device)
    with working_on(device, config.threads), joined(device) as ranks:
        yield device, ranks


def _optimizer(
    config: TrainConfig, weights: Weights, planner: TrainingPlanner, ranks: Ranks
) -> Optimizer:
    return Optimizer(
        FlatParameters(weights.dense_shapes, weights.values, weights.grads, ranks),
        weights.shards,
        config.optimizer,
        weight_decay=config.weight_decay,
        clip_norm=config.clip_norm,
        ema=config.average,
        offloaded=planner.offload.zeros if planner.plan.offloads else None,
    )


def _shards(run: ResolvedRun, spec: Spec, device: Device, ranks: Ranks) -> dict[str, Shard]:
    sections = even_split(spec.vocab_size, ranks.size)
    shards = {}
    for name, touched in run.sparse_embeddings(spec).items():
        rows = torch.empty(sections[ranks.rank], spec.dim, dtype=torch.float32, device=device.torch)
        shards[name] = Shard(rows, sections, ranks, room=min(touched, len(rows)))
    return shards
