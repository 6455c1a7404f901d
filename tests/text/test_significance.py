"""The paired bootstrap, against sacreBLEU's own and on noise."""

import random

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from scrimp.runs._progress import Progress
from scrimp.tasks._gain import bleu_against_the_start
from scrimp.text._metrics import Metrics
from scrimp.text._significance import mean_loss, p_value

WORDS = [f"word{number}" for number in range(30)]


def references(count):
    rng = random.Random(count)
    return [" ".join(rng.choices(WORDS, k=rng.randint(4, 12))) for _ in range(count)]


def spoiled(lines, share, seed):
    rng = random.Random(seed)
    return [" ".join("oh" if rng.random() < share else w for w in line.split()) for line in lines]


def metrics_of(hypotheses, lines, groups):
    metrics = Metrics("en", chrf=True, groups=groups)
    for pair in zip(hypotheses, lines, strict=True):
        metrics.add(*pair)
    return metrics


def test_the_p_values_are_sacrebleus():
    lines = references(61)
    systems = [("a", spoiled(lines, 0.3, 1)), ("b", spoiled(lines, 0.33, 2))]
    kinds = {"bleu": BLEU(), "chrf": CHRF()}
    _, expected = PairedTest(systems, kinds, [lines], test_type="bs", n_samples=1000)()
    first, second = (metrics_of(hypotheses, lines, 100) for _, hypotheses in systems)
    for name, column in ("bleu", "BLEU"), ("chrf", "chrF2"):
        assert first.p_value(name, second) == pytest.approx(expected[column][1].p_value)
        assert 0.01 < first.p_value(name, second) < 0.9
    assert first.p_value("bleu", first) == 1


def test_too_few_rows_tell_nothing():
    assert p_value([[1, 1]] * 19, [[9, 1]] * 19, mean_loss) is None
    assert p_value([[1, 1]] * 20, [[9, 1]] * 20, mean_loss) < 0.01


@pytest.mark.slow
def test_noise_is_seldom_taken_for_a_gain():
    rng = np.random.default_rng(0)

    def system():
        return np.stack([rng.normal(30, 5, 32), np.full(32, 10)], 1)

    assert sum(p_value(system(), system(), mean_loss) < 0.05 for _ in range(100)) <= 12


@pytest.mark.parametrize(("share", "is_a_gain"), [(0.3, False), (0.1, True)])
def test_directions_of_different_sizes_are_compared_with_the_start(share, is_a_gain):
    def validation(share, seed):
        texts = references(25), references(90)
        return [metrics_of(spoiled(lines, share, seed), lines, 40) for lines in texts]

    progress = Progress()
    assert bleu_against_the_start(progress, validation(0.3, 1)) == {}
    progress.step = 1
    assert (bleu_against_the_start(progress, validation(share, 2))["p_value"] < 0.05) == is_a_gain
    assert bleu_against_the_start(Progress(step=1), validation(share, 2)) == {}
