"""The constants that differ between a CPU and a CUDA GPU. This module does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple

from scrimp.memory._sizes import MIB


class RnnLibrary(NamedTuple):
    """The memory that a fused RNN library holds for each cell."""

    hidden_sizes: int  # for each row, in units of the larger of the input and hidden sizes
    weight_copies: int
    fixed_bytes: int
    runs_backward: bool  # if False, it runs only forward passes that save no activations


@dataclass(frozen=True)
class DeviceProfile:
    """How much work a kind of device should be given at once, and what its libraries allocate.

    Each margin that a plan leaves is here too.
    """

    is_host: bool  # whether a budget counts the resident memory of the whole process
    micro_batch_tokens: int  # source tokens beyond which a larger micro-batch is no faster
    micro_batch_cost: int  # the fixed cost of one more micro-batch, in tokens
    chunk_positions: int  # of a long row, beyond which a larger chunk is no faster
    key_block: int  # the most keys that such a chunk attends to at once
    loss_rows: int  # rows of logits in one chunk of the loss
    loss_bytes: int  # the same for `TrainStep`, whose minimum budget it raises
    search_rows: int  # hypotheses in one batch of beam search
    search_interval: int  # steps of beam search between two reads of its results by the host
    window_elements: int  # of a long array, such as an optimizer's state, handled at once
    slice_elements: int  # of an offloaded weight, moved and multiplied at once
    offload_flops: int  # the time to read or write one offloaded byte, expressed in FLOPs
    rnn_rows: int  # rows in one segment of a recurrent layer; more would not fit a CPU's cache
    rnn_library: RnnLibrary  # oneDNN's figures are measured, and cuDNN's are estimates
    pass_flops: tuple[float, float]  # a pass's overhead in FLOPs: (per operation, per weight)
    reserve_bytes: int  # for allocations that no formula or probe sees
    first_use_bytes: int  # all the code, threads and buffers that a run has yet to load
    code_bytes: int  # of that, the kernels of one model's pass; measured at up to 16 MiB on a CPU
    thread_bytes: int  # and the buffers that the matrix library keeps for each thread
    exchange_elements: int  # the most embedding values that a rank sends or receives in a round
    process_group_bytes: int  # what gloo or NCCL may add to the process
    reduction_bytes: int  # gloo's buffers for a reduction
    exchange_bytes: int  # the embedding rows in transit during one round
    window_buffers: int  # for each offloaded array; a GPU fills one while it computes on another
    # What a native model allocates outside its workspace: chunks of layer norm, and either the
    # gaps in the heap or the caching allocator's rounding of each buffer.
    temporary_bytes: int

    # A measured size is rounded up to a multiple of one of these, so that noise changes no plan.
    calibrated_runtime_step: int  # the runtime, once a miniature model has loaded every kernel
    runtime_step: int = 16 * MIB  # any other runtime
    start_up_step: int = 32 * MIB  # a peak before the work, such as that of loading a tokenizer

    # Margins for host memory that a phase takes beyond what its formula counts.
    tokenizing_margin: int = 32 * MIB  # while a pretrained tokenizer turns the text into ids
    whole_load_margin: int = 64 * MIB  # while weights are made from a file that is read whole
    export_margin: int = 32 * MIB  # while an export converts and writes

    @property
    def retry_margin(self) -> int:
        """What a refusal adds to a measured need, so that the budget which it states does work.

        The retry measures the runtime again, and its estimate may lie two steps above that.
        """
        return 2 * self.runtime_step

    @property
    def first_retry_margin(self) -> int:
        """The same before any real pass, when the generous `kernel_bytes` makes up one step."""
        return self.runtime_step

    @property
    def search_first_use_bytes(self) -> int:
        """The share of `first_use_bytes` for a search, which has no backward pass or optimizer."""
        return self.first_use_bytes // 2

    def kernel_bytes(self, threads: int) -> int:
        """Return what the first real pass adds to a process that has made one on fake tensors."""
        return self.code_bytes + threads * self.thread_bytes


PROFILES = {
    "cpu": DeviceProfile(
        is_host=True,
        micro_batch_tokens=4096,
        micro_batch_cost=200,
        chunk_positions=2048,
        key_block=1024,
        loss_rows=512,
        loss_bytes=64 * MIB,
        search_rows=640,
        search_interval=1,
        window_elements=2**18,
        slice_elements=2**20,
        offload_flops=100,
        rnn_rows=1024,
        rnn_library=RnnLibrary(6, 1, MIB, runs_backward=False),
        pass_flops=(1e6, 150),
        reserve_bytes=24 * MIB,
        first_use_bytes=96 * MIB,
        code_bytes=16 * MIB,
        thread_bytes=4 * MIB,
        exchange_elements=2**19,
        process_group_bytes=16 * MIB,
        reduction_bytes=3 * MIB,
        exchange_bytes=6 * MIB,
        window_buffers=1,
        temporary_bytes=6 * MIB,
        calibrated_runtime_step=8 * MIB,
    ),
    "cuda": DeviceProfile(
        is_host=False,
        micro_batch_tokens=65536,
        micro_batch_cost=16000,
        chunk_positions=16384,
        key_block=4096,
        loss_rows=4096,
        loss_bytes=512 * MIB,
        search_rows=4096,
        search_interval=4,
        window_elements=2**22,
        slice_elements=2**23,
        offload_flops=3000,
        rnn_rows=65536,
        rnn_library=RnnLibrary(24, 3, 16 * MIB, runs_backward=True),
        pass_flops=(5e8, 6000),
        reserve_bytes=128 * MIB,
        first_use_bytes=512 * MIB,
        code_bytes=512 * MIB,
        thread_bytes=0,
        exchange_elements=2**22,
        process_group_bytes=1024 * MIB,
        reduction_bytes=3 * MIB,
        exchange_bytes=96 * MIB,
        window_buffers=2,
        temporary_bytes=160 * MIB,
        calibrated_runtime_step=16 * MIB,
    ),
}
HOST = PROFILES["cpu"]
