"""Running the passes that a plan divides a batch into."""

from collections.abc import Iterator

from scrimp.train_step._losses import Result
from scrimp.train_step._passes import Pass, Passes
from scrimp.train_step._plan import Plan
from scrimp.train_step._precision import exact_bytes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.restoring._model_state import ModelState


def follow_plan(
    passes: Passes,
    plan: Plan,
    batch: RowBatch,
    weight: float | None,
    *,
    averages: bool,
    is_proven: bool,
) -> Iterator[Result]:
    """Run a batch as planned, and yield the result of each pass.

    `weight` and `averages` are as for `Pass`. `is_proven` says whether a split has been checked.
    """
    choice = plan.choice
    whole = Pass(
        batch,
        slice(0, batch.count),
        choice.level,
        passes.streaming(choice.chunks),
        averages=averages,
        weight=weight,
        pieces=choice.pieces,
    )
    # Rows that may cost more than the measured ones are watched as they run.
    guarded_room = 0
    if passes.traits.depends_on_values:
        guarded_room = int(plan.room * plan.constraints.caution)
    for how in _micro_batches(passes, whole, plan.spans, is_proven=is_proven):
        room = None
        if guarded_room:
            room = guarded_room + _unborn_bytes(passes, plan)
        yield passes.run(how, choice.burst * choice.nbytes, room)


def _unborn_bytes(passes: Passes, plan: Plan) -> int:
    """Return the bytes of the gradients that a pass will make. A plan's room excludes them."""
    weights = passes.trained_weights()
    held = sum(exact_bytes(weight) for weight in weights if weight.grad is not None)
    return max(0, plan.report.parts.get("gradients", 0) - held)


def _micro_batches(
    passes: Passes, whole: Pass, spans: list[slice], *, is_proven: bool
) -> Iterator[Pass]:
    """Yield each pass, with the model as the whole batch would have found it.

    So buffers that a pass changes, as in spectral norm, change once, and so does a generator that
    is drawn from once.
    """
    if len(spans) == 1:
        yield whole
        return
    generators = passes.snapshot.generators
    model_state = ModelState(passes.snapshot.modules)
    random_state = generators.state()
    for index, span in enumerate(spans):
        if index and is_proven:
            model_state.restore()
            generators.restore(random_state)
        elif index:  # attributes may be tallies, and only torch's draws for each row are known
            model_state.restore_buffers()
            generators.restore(random_state, only_torchs=True)
        yield whole._replace(span=span, noise_stream=None if is_proven else index)
