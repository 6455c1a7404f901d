"""`--holdout`: which pairs are set aside, and that training never sees them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scrimp
from scrimp import InputError
from scrimp.text._holdout import Holdout
from scrimp.translation.config._resolve import resolve
from tests.support import events, toy_config

PAIRS = [(f"line {n}", f"ligne {n}") for n in range(40)]


@given(st.permutations(PAIRS + PAIRS[:20] + [("", "blank")]), st.integers(1, 39))
def test_the_choice_depends_on_the_text_alone(shuffled, count):
    chosen = list(Holdout(shuffled, count))
    assert chosen == list(Holdout(PAIRS, count)) and len(set(chosen)) == count
    assert [(b, a) for a, b in chosen] == list(Holdout([(b, a) for a, b in PAIRS], count))


def test_something_must_be_left_to_train_on():
    with pytest.raises(InputError, match="only 40 different pairs"):
        list(Holdout(PAIRS * 2, 40))


def test_a_run_validates_on_the_pairs_that_it_does_not_train_on(tmp_path):
    config = toy_config(tmp_path, valid=(), holdout=10, steps=5, para_directions="en-fr,fr-en")
    objectives = resolve(config).objectives
    for direction, held_out in objectives.validation().items():
        assert len(set(held_out)) == 10 and not set(held_out) & set(objectives.text(direction))
    scrimp.train(config)
    assert events(config.out, "validation")[0]["directions"].keys() == {"en-fr", "fr-en"}
