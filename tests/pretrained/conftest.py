from functools import cache

import pytest

from tests.pretrained.folders import FAMILIES, build

_QUICK = ("nllb",)  # the other families run in the slow suite


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A function that returns the folder of a family's model, which no test may change."""
    return cache(lambda family, **sizes: build(tmp_path_factory.mktemp(family), family, **sizes))


@pytest.fixture(
    params=[f if f in _QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def family(request):
    return request.param
