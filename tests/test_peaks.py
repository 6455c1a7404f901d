"""The real peak of each way in, measured from outside at the minimum that it states.

`train` and `translate` are in test_promises.py, and `--init` in pretrained/test_budget.py.
"""

import json

import pytest

from tests import peak_jobs
from tests.support import BUILD_BYTES, MIB, in_a_child, run_python

slow = pytest.mark.slow


def assert_fits(job, *args, share=0.7):
    done = run_python(*in_a_child(job, *args))
    budget = json.loads(done.out.splitlines()[-1])
    assert share * budget <= done.peak_bytes <= budget
    assert "over its budget" not in done.err


@pytest.mark.parametrize("way", ["in memory", "offload", pytest.param("bf16", marks=slow)])
def test_train_step_trains_saves_and_loads(scratch, way):
    assert_fits(peak_jobs.train_step, scratch, way)


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=slow)])
def test_the_trainer_saves_resumes_and_loads_its_best_model(tmp_path, family):
    assert_fits(peak_jobs.trainer, tmp_path, family)


def test_lightning_saves_and_resumes(tmp_path):
    assert_fits(peak_jobs.lightning, tmp_path)


@pytest.mark.parametrize(
    "how", ["tolist", *(pytest.param(how, marks=slow) for how in ("numpy", "list", "array"))]
)
def test_sizes_that_python_reads_from_the_batch(how):
    assert_fits(peak_jobs.sizes_from_values, how)


@slow
def test_a_loss_with_its_own_autograd_function_over_an_offloaded_weight(scratch):
    assert_fits(peak_jobs.own_autograd_function, scratch)


@slow
@pytest.mark.parametrize("images", ["2011", "1021", "1111"])
def test_rows_with_any_number_of_images_get_a_minimum_that_works(images):
    assert_fits(peak_jobs.llava, *images)


def test_a_long_row_has_one_minimum_whatever_budget_asks():
    budgets = 1, 450 * MIB + BUILD_BYTES, 550 * MIB + BUILD_BYTES
    minimums = json.loads(run_python(*in_a_child(peak_jobs.long_row, 40_000, *budgets)).out)
    assert len(minimums) == 3
    assert max(minimums) - min(minimums) <= 16 * MIB  # one step of the runtime's estimate
    assert max(minimums) < 1024 * MIB + BUILD_BYTES  # a square mask alone would take 1,525


@slow
def test_that_minimum_is_within_15_percent_of_the_peak():
    assert_fits(peak_jobs.long_row, 33_000, share=1 / 1.15)


def test_a_peak_over_the_budget_is_reported():
    done = run_python(*in_a_child(peak_jobs.hoarding))
    assert done.peak_bytes > json.loads(done.out)
    assert done.err.count("which is over its budget") == 1
