"""The peak of live tensor bytes on the CPU, from the allocator's own reports to the profiler."""

from contextlib import contextmanager
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


@contextmanager
def tensor_peak():
    """Yields a function that, after the block, gives the most bytes it held above its start."""

    def peak():
        changes = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in changes))

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        yield peak
