"""`--holdout`: which pairs are set aside."""

from tempfile import TemporaryFile
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scrimp
from scrimp import InputError
from scrimp.settings._resolve import resolve
from scrimp.text import _line_set
from scrimp.text._holdout import Holdout
from scrimp.text._line_set import LineSet
from tests.support import events, toy_config

PAIRS = [(f"line {n}", f"{word} {n}") for n in range(40) for word in ("ligne", "rang")]


@given(st.permutations(PAIRS + PAIRS[:20] + [("", "blank")]), st.integers(1, 39))
def test_the_choice_depends_on_the_text_alone(shuffled, count):
    chosen = list(Holdout(shuffled, count))
    assert chosen == list(Holdout(PAIRS, count))
    assert len({source for source, _ in chosen}) == len(chosen) == count


def test_something_must_be_left_to_train_on():
    with pytest.raises(InputError, match="only 40 different sources"):
        list(Holdout(PAIRS * 2, 40))


def test_a_run_validates_on_the_pairs_that_it_does_not_train_on(tmp_path):
    config = toy_config(tmp_path, valid=(), holdout=10, steps=5, para_directions="en-fr,fr-en")
    objectives = resolve(config).objectives
    for direction, held_out in objectives.validation().items():
        assert len(set(held_out)) == 10 and not set(held_out) & set(objectives.text(direction))
    scrimp.train(config)
    assert events(config.out, "validation")[0]["directions"].keys() == {"en-fr", "fr-en"}


@given(st.lists(st.text("ab", max_size=5)), st.lists(st.text("ab", max_size=5)))
def test_the_set_on_disk_answers_as_one_in_memory(added, asked):
    with TemporaryFile(buffering=0) as file, patch.object(_line_set, "_HINTS", 4):  # as when full
        lines = LineSet(file, len(added))
        for line in added:
            lines.add(line)
        assert all((line in lines) == (line in added) for line in added + asked)
