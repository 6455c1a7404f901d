"""Putting the parts of a training run together, once it is known to fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._devices import Device, get_device, working_on
from scrimp.memory._workspace import workspace
from scrimp.plan._planner import Limits
from scrimp.ranks._group import Ranks
from scrimp.ranks._joining import joined
from scrimp.ranks._launch import even_sections, launch
from scrimp.sparse._shard import Shard
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation._architectures import build_model
from scrimp.translation._config import TrainConfig, model_spec, sparse_tables
from scrimp.translation._engine import Engine
from scrimp.translation._feed import Feed
from scrimp.translation._lines import LineTranslator
from scrimp.translation._loop import Event, Loop
from scrimp.translation._opening import Opening, share_opening
from scrimp.translation._planning import TrainingPlanner
from scrimp.translation._run_folder import RunFolder
from scrimp.translation._signals import deferred_interrupts
from scrimp.translation._spec import Spec
from scrimp.translation._train import TrainResult

Found = Opening | ScrimpError | None  # by the leader; None on the other ranks


def plan_session(config: TrainConfig, found: Found) -> dict[str, Any]:
    with _working(config) as (device, ranks):
        inputs = share_opening(config, found, ranks).inputs
        return TrainingPlanner(config, inputs, device, ranks).summary()


def run_session(
    config: TrainConfig, found: Found, folder: RunFolder, on_event: Callable[[Event], None]
) -> TrainResult:
    with _working(config) as (device, ranks):
        opening = share_opening(config, found, ranks)
        inputs, progress = opening.inputs, opening.progress
        planner = TrainingPlanner(config, inputs, device, ranks, progress.runtime_bytes)
        with ranks.together():
            plan = planner.require_fit()
        progress.runtime_bytes = plan.parts["runtime"]
        assert inputs.vocabulary is not None  # with no room to learn it, the plan does not fit
        with ranks.together():
            if ranks.leads:
                folder.begin(config, inputs.vocabulary, progress)
        vocabulary = Vocabulary(inputs.vocabulary, config.tokens)
        feed = Feed(config, inputs, vocabulary, folder, ranks)
        device.release_cached()

        spec = model_spec(config, len(vocabulary))
        shards = _shards(config, spec, device, ranks)
        model = build_model(spec, device.torch, planner.dtype, trainable=True, shards=shards)
        ratio = feed.counts.target_tokens / feed.counts.source_tokens
        limits = Limits.for_max_len(config.max_len)
        translator = LineTranslator(Engine(model, plan, device, ranks), vocabulary, limits, ratio)
        loop = Loop(config, translator, feed, folder, progress, on_event)
        with deferred_interrupts() as stop:
            on_event(
                {
                    "event": "start",
                    "step": progress.step,
                    "seconds": progress.seconds,
                    "total_steps": loop.total,
                    "corpus": asdict(feed.counts),
                    "vocab_size": spec.vocab_size,
                    "parameters": plan.footprint.parameters,
                    "device": str(device.torch),
                    "ranks": ranks.size,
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


def _shards(config: TrainConfig, spec: Spec, device: Device, ranks: Ranks) -> dict[str, Shard]:
    sections = even_sections(spec.vocab_size, ranks.size)
    shards = {}
    for name, touched in sparse_tables(config, spec).items():
        rows = torch.empty(sections[ranks.rank], spec.dim, dtype=torch.float32, device=device.torch)
        shards[name] = Shard(rows, sections, ranks, room=min(touched, len(rows)))
    return shards
