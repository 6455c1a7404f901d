"""`TrainStep`: one update of any PyTorch model inside a budget.

Other packages use it through the names here. Each loads on first use, so that translating with an
offloaded model does not pay for the code that trains.

- To train: a `GradientAccumulator` sets the gradients, given a `Budget` and a `Loss`.
- To evaluate or generate: a `BatchRunner` that does not train.
- To plan before a model is loaded: `least_pass_bytes` and `least_step_bytes`, on its skeleton.
- To place and read a model's large weights: an `Offloader`, and a `Stream` from it.
- To save and load a slice at a time: the names of the last group.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scrimp.train_step._accumulator import GradientAccumulator
    from scrimp.train_step._accumulator import WeightedRows
    from scrimp.train_step._accumulator import scale_gradients
    from scrimp.train_step._budget import Budget
    from scrimp.train_step._budget import Folder
    from scrimp.train_step._budget import GAPS
    from scrimp.train_step._data_parallel import ranks_of
    from scrimp.train_step._data_parallel import sum_gradients
    from scrimp.train_step._passes import RowLayout
    from scrimp.train_step._passes import described
    from scrimp.train_step._plan import StepPlan
    from scrimp.train_step._rows import RowBatch
    from scrimp.train_step._rows import joined
    from scrimp.train_step._runner import BatchRunner
    from scrimp.train_step._runner import Split
    from scrimp.train_step.stepping._integrity import Integrity
    from scrimp.train_step._losses import FunctionLoss
    from scrimp.train_step._losses import Loss
    from scrimp.train_step._losses import Result
    from scrimp.train_step._losses import divisor
    from scrimp.train_step._head_loss import IGNORE_INDEX
    from scrimp.train_step._hugging_face import HuggingFaceLoss
    from scrimp.train_step._hugging_face import count_terms
    from scrimp.train_step._hugging_face import is_hugging_face
    from scrimp.train_step._hugging_face import predicts_next_token
    from scrimp.train_step.interception._reductions import Reductions
    from scrimp.train_step._estimating import least_pass_bytes
    from scrimp.train_step._estimating import least_step_bytes
    from scrimp.train_step.offloading._offloader import Offloader
    from scrimp.train_step.offloading._offloader import is_worth_offloading
    from scrimp.train_step.offloading._offloader import offloadable
    from scrimp.train_step.offloading._stream import Stream
    from scrimp.train_step.offloading._streamed_calls import StreamedCalls
    from scrimp.train_step.saving._folder import make_room_to_save
    from scrimp.train_step.saving._mapped_copies import copying_in_slices
    from scrimp.train_step.saving._mapped_copies import unmapped
    from scrimp.train_step.saving._optimizer_state import check_optimizer_state
    from scrimp.train_step.saving._optimizer_state import load_optimizer_state
    from scrimp.train_step.saving._optimizer_state import make_room_to_load
    from scrimp.train_step.saving._pretrained import load_in_slices
    from scrimp.train_step.saving._pretrained import move_resident
    from scrimp.train_step.saving._state_file import read_state
    from scrimp.train_step.saving._state_file import write_state
    from scrimp.train_step.saving._weights import WeightsFile
    from scrimp.train_step.stepping._masters import keep_precision_on_load

__all__ = [
    "GradientAccumulator",
    "WeightedRows",
    "scale_gradients",
    "Budget",
    "Folder",
    "GAPS",
    "ranks_of",
    "sum_gradients",
    "RowLayout",
    "described",
    "StepPlan",
    "RowBatch",
    "joined",
    "BatchRunner",
    "Split",
    "Integrity",
    "FunctionLoss",
    "Loss",
    "Result",
    "divisor",
    "IGNORE_INDEX",
    "HuggingFaceLoss",
    "count_terms",
    "is_hugging_face",
    "predicts_next_token",
    "Reductions",
    "least_pass_bytes",
    "least_step_bytes",
    "Offloader",
    "is_worth_offloading",
    "offloadable",
    "Stream",
    "StreamedCalls",
    "make_room_to_save",
    "copying_in_slices",
    "unmapped",
    "check_optimizer_state",
    "load_optimizer_state",
    "make_room_to_load",
    "load_in_slices",
    "move_resident",
    "read_state",
    "write_state",
    "WeightsFile",
    "keep_precision_on_load",
]

_NAMES_BY_MODULE = {
    # Training, evaluating and generating
    "_accumulator": ['GradientAccumulator', 'WeightedRows', 'scale_gradients'],
    "_budget": ['Budget', 'Folder', 'GAPS'],
    "_data_parallel": ['ranks_of', 'sum_gradients'],
    "_passes": ['RowLayout', 'described'],
    "_plan": ['StepPlan'],
    "_rows": ['RowBatch', 'joined'],
    "_runner": ['BatchRunner', 'Split'],
    "stepping._integrity": ['Integrity'],
    # Losses
    "_losses": ['FunctionLoss', 'Loss', 'Result', 'divisor'],
    "_head_loss": ['IGNORE_INDEX'],
    "_hugging_face": ['HuggingFaceLoss', 'count_terms', 'is_hugging_face', 'predicts_next_token'],
    "interception._reductions": ['Reductions'],
    # Planning ahead
    "_estimating": ['least_pass_bytes', 'least_step_bytes'],
    # Offloading
    "offloading._offloader": ['Offloader', 'is_worth_offloading', 'offloadable'],
    "offloading._stream": ['Stream'],
    "offloading._streamed_calls": ['StreamedCalls'],
    # Saving and loading
    "saving._folder": ['make_room_to_save'],
    "saving._mapped_copies": ['copying_in_slices', 'unmapped'],
    "saving._optimizer_state": ['check_optimizer_state', 'load_optimizer_state', 'make_room_to_load'],
    "saving._pretrained": ['load_in_slices', 'move_resident'],
    "saving._state_file": ['read_state', 'write_state'],
    "saving._weights": ['WeightsFile'],
    "stepping._masters": ['keep_precision_on_load'],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
