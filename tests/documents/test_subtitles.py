"""A subtitle's sentence is translated whole, and then shared out between its lines and cues."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp.text._sources import Reading
from scrimp.text.documents._sharing import shared_out
from scrimp.text.documents.formats._subtitles import Subtitles


def srt(cues, ending="\n", seconds_apart=2):
    blocks = []
    for number, cue in enumerate(cues):
        start = number * seconds_apart
        times = (f"00:{s // 60:02}:{s % 60:02},000" for s in (start, start + 1))
        blocks.append(f"{number + 1}\n{' --> '.join(times)}\n{cue}\n")
    return "\n".join(blocks).replace("\n", ending)


def opened(folder, text):
    (folder / "a.srt").write_bytes(text.encode())
    return Subtitles(folder / "a.srt", Reading("utf-8"), ("en", "fr"))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("cues", "translations", "expected"),
    [
        (
            ["We are going to\nLondon next week."],
            {"We are going to London next week.": "Nous allons à Londres la semaine prochaine."},
            ["Nous allons à Londres\nla semaine prochaine."],
        ),
        (
            ["-Ready?\n- Not yet", "<i>If it rains,</i>", "{\\an8}I stay."],
            {
                "Ready?": "Prêt ?",
                "Not yet If it rains, I stay.": "Pas encore s'il pleut, je reste.",
            },
            ["-Prêt ?\n- Pas encore", "<i>s'il pleut,</i>", "{\\an8}je reste."],
        ),
        (
            ["<i>Thank you\nvery much.</i>", "CHAPTER ONE", "A <b>big dog</b>", "runs."],
            {
                "Thank you very much.": "Merci.",
                "CHAPTER ONE": "UN",
                "A <b>big dog</b> runs.": "<b>Un très grand chien</b> court.",
            },
            ["<i>Merci.</i>", "UN", "<b>Un très grand chien</b>", "court."],
        ),
        (["Thank", "you."], {"Thank you.": "Merci."}, ["Merci.", "Merci."]),
        (
            ["我们去\n北京", "好"],
            {"我们去北京": "We go there", "好": "Good"},
            ["We go\nthere", "Good"],
        ),
    ],
)
def test_a_sentence_is_whole_for_the_model(tmp_path, cues, translations, expected, ending):
    subtitles = opened(tmp_path, srt(cues, ending))
    assert [message.text for message in subtitles.messages] == list(translations)
    assert subtitles.written(list(translations.values())).decode() == srt(expected, ending)


def test_a_long_pause_ends_a_sentence(tmp_path):
    subtitles = opened(tmp_path, srt(["Paris, at night", "We left."], seconds_apart=9))
    assert subtitles.messages == [(3, "Paris, at night"), (7, "We left.")]


LINE = st.tuples(
    st.sampled_from(["{}", "- {}", "<i>{}</i>", "{{\\an8}}{}", " {} "]),
    st.lists(st.sampled_from(["dog", "Cat", "ran.", "so,", "<b>it</b>"]), min_size=1, max_size=4),
).map(lambda each: each[0].format(" ".join(each[1])))
CUES = st.lists(st.lists(LINE, min_size=1, max_size=3).map("\n".join), min_size=1, max_size=6)


@given(CUES, st.sampled_from(["\n", "\r\n", "\r"]))
def test_only_the_words_change_and_each_stays_in_its_cue(tmp_path_factory, cues, ending):
    def respelled(text):
        return text.replace("dog", "gog").replace("Cat", "Tac").replace("ran", "nar")

    text = srt(cues, ending)
    subtitles = opened(tmp_path_factory.mktemp("srt"), text)
    found = subtitles.written([respelled(each.text) for each in subtitles.messages]).decode()
    assert found == respelled(text)


@given(
    st.lists(st.sampled_from(["mot", "?", "<a b>", "«", "好", " ", " "]), min_size=1).map("".join),
    st.lists(st.sampled_from(["a", "some words,"]), min_size=1, max_size=5),
)
def test_sharing_loses_nothing_and_cuts_no_tag(translation, parts):
    shares = shared_out(translation.strip(), parts)
    assert len(shares) == len(parts)
    assert re.sub(" ", "", "".join(shares)) == re.sub(" ", "", translation)
    assert sum(share.count("<a b>") for share in shares) == translation.count("<a b>")
