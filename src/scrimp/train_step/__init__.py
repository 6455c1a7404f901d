"""`TrainStep`: one update of any PyTorch model inside a budget.

Other packages use it through the names here. Each loads on first use, so that translating with an
offloaded model does not pay for the code that trains.

- To train: a `GradientAccumulator` sets the gradients, given a `Budget` and a `Loss`.
- To evaluate or generate: a `BatchRunner` that does not train.
- To plan before a model is loaded: `least_pass` and `least_step_bytes`, on its skeleton.
- To place and read a model's large weights: an `Offloader`, and a `Stream` from it.
- To save and load a slice at a time: the names of the last group.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scrimp.train_step._accumulator import GradientAccumulator, WeightedRows, scale_gradients
    from scrimp.train_step._budget import GAPS, Budget, Folder
    from scrimp.train_step._data_parallel import ranks_of, sum_gradients
    from scrimp.train_step._estimating import least_pass, least_step_bytes
    from scrimp.train_step._head_form import HeadForm
    from scrimp.train_step._head_loss import IGNORE_INDEX
    from scrimp.train_step._hugging_face import (
        HuggingFaceLoss,
        count_terms,
        is_hugging_face,
        predicts_next_token,
    )
    from scrimp.train_step._losses import FunctionLoss, Loss, Result, divisor
    from scrimp.train_step._passes import RowLayout
    from scrimp.train_step._plan import StepPlan
    from scrimp.train_step._replaying import described
    from scrimp.train_step._rows import RowBatch, joined
    from scrimp.train_step._runner import BatchRunner, Split
    from scrimp.train_step._token_scores import token_scores
    from scrimp.train_step.interception._reductions import Reductions
    from scrimp.train_step.offloading._offloader import Offloader, is_worth_offloading, offloadable
    from scrimp.train_step.offloading._stream import Stream
    from scrimp.train_step.offloading._streamed_calls import StreamedCalls
    from scrimp.train_step.restoring._snapshot import in_eval_mode
    from scrimp.train_step.saving._folder import make_room_to_save
    from scrimp.train_step.saving._mapped_copies import copying_in_slices, unmapped
    from scrimp.train_step.saving._optimizer_state import (
        check_optimizer_state,
        load_optimizer_state,
        make_room_to_load,
    )
    from scrimp.train_step.saving._pretrained import from_pretrained, load_in_slices, move_resident
    from scrimp.train_step.saving._state_file import read_state, write_state
    from scrimp.train_step.saving._weights import WeightsFile
    from scrimp.train_step.stepping._integrity import Integrity
    from scrimp.train_step.stepping._masters import keep_precision_on_load

__all__ = [
    "GAPS",
    "IGNORE_INDEX",
    "BatchRunner",
    "Budget",
    "Folder",
    "FunctionLoss",
    "GradientAccumulator",
    "HeadForm",
    "HuggingFaceLoss",
    "Integrity",
    "Loss",
    "Offloader",
    "Reductions",
    "Result",
    "RowBatch",
    "RowLayout",
    "Split",
    "StepPlan",
    "Stream",
    "StreamedCalls",
    "WeightedRows",
    "WeightsFile",
    "check_optimizer_state",
    "copying_in_slices",
    "count_terms",
    "described",
    "divisor",
    "from_pretrained",
    "in_eval_mode",
    "is_hugging_face",
    "is_worth_offloading",
    "joined",
    "keep_precision_on_load",
    "least_pass",
    "least_step_bytes",
    "load_in_slices",
    "load_optimizer_state",
    "make_room_to_load",
    "make_room_to_save",
    "move_resident",
    "offloadable",
    "predicts_next_token",
    "ranks_of",
    "read_state",
    "scale_gradients",
    "sum_gradients",
    "token_scores",
    "unmapped",
    "write_state",
]

_NAMES_BY_MODULE = {
    # Training, evaluating and generating
    "_accumulator": ["GradientAccumulator", "WeightedRows", "scale_gradients"],
    "_budget": ["Budget", "Folder", "GAPS"],
    "_data_parallel": ["ranks_of", "sum_gradients"],
    "_passes": ["RowLayout"],
    "_replaying": ["described"],
    "_plan": ["StepPlan"],
    "_rows": ["RowBatch", "joined"],
    "_runner": ["BatchRunner", "Split"],
    "restoring._snapshot": ["in_eval_mode"],
    "stepping._integrity": ["Integrity"],
    # Losses
    "_losses": ["FunctionLoss", "Loss", "Result", "divisor"],
    "_token_scores": ["token_scores"],
    "_head_form": ["HeadForm"],
    "_head_loss": ["IGNORE_INDEX"],
    "_hugging_face": ["HuggingFaceLoss", "count_terms", "is_hugging_face", "predicts_next_token"],
    "interception._reductions": ["Reductions"],
    # Planning ahead
    "_estimating": ["least_pass", "least_step_bytes"],
    # Offloading
    "offloading._offloader": ["Offloader", "is_worth_offloading", "offloadable"],
    "offloading._stream": ["Stream"],
    "offloading._streamed_calls": ["StreamedCalls"],
    # Saving and loading
    "saving._folder": ["make_room_to_save"],
    "saving._mapped_copies": ["copying_in_slices", "unmapped"],
    "saving._optimizer_state": [
        "check_optimizer_state",
        "load_optimizer_state",
        "make_room_to_load",
    ],
    "saving._pretrained": ["from_pretrained", "load_in_slices", "move_resident"],
    "saving._state_file": ["read_state", "write_state"],
    "saving._weights": ["WeightsFile"],
    "stepping._masters": ["keep_precision_on_load"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
