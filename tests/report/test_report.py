import json
import re
import shutil
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scrimp
from scrimp.cli import main
from scrimp.report._curves import Curve
from tests.support import MIB, events, toy_config

HOSTILE = '</td><script>alert(1)</script><img src=x onerror="alert(2)"> &amp; <!--'


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_has_every_section_and_needs_nothing_else(trained):
    page = Parsed(trained / "report.html")
    titles = {"Memory in MiB", "Loss for each token", "Validation BLEU", "Target tokens a second"}
    assert titles | {"budget", "predicted", "measured", "workspace"} < set(page.texts)
    source = (trained.parent / "valid.en").read_text().splitlines()[0]
    assert page.texts[page.texts.index(source) :][:3] == [source, source.upper(), source.upper()]
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import|https?:", (trained / "report.html").read_text())
    peak = events(trained, "validation")[-1]["peak_bytes"]
    assert float(page.texts[page.texts.index("peak") + 2].replace(",", "")) >= peak / MIB - 1


@pytest.mark.parametrize("validated", [True, False])
def test_markup_in_a_sentence_or_a_name_stays_text(tmp_path, validated):
    config = toy_config(tmp_path, steps=1, out=tmp_path / "<b>run")
    for path in (*config.train, *config.valid):
        path.write_text(f"{HOSTILE}\n{path.read_text()}")
    scrimp.train(config if validated else replace(config, valid=()))
    written = (config.out / "report.html").read_text()
    assert main(["report", str(config.out)]) == 0
    assert (config.out / "report.html").read_text() == written
    page = Parsed(config.out / "report.html")
    assert page.texts.count(HOSTILE) >= 2
    assert "<b>run" in page.texts
    assert not page.tags & {"script", "img", "b"}


def test_a_half_written_log_is_read_and_a_broken_one_is_named(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    first = json.dumps(events(run)[0] | {"loss": None})
    for log, code in (("", 0), (f'{first}\n{{"event": "upd', 0), (f"{first}\n[]\n{first}", 2)):
        (run / "log.jsonl").write_text(log)
        assert main(["report", str(run)]) == code
    assert "log.jsonl, line 2" in capsys.readouterr().err


def test_someone_elses_report_is_left_alone(tmp_path, caplog):
    (tmp_path / "report.html").write_text("mine")
    scrimp.train(toy_config(tmp_path, steps=1, out=tmp_path))
    assert "No report was written" in caplog.text
    assert main(["report", str(tmp_path)]) == 2
    assert (tmp_path / "report.html").read_text() == "mine"


@given(st.integers(1, 3000), st.integers(0, 2999))
def test_a_curve_stays_small_and_keeps_its_peak_and_its_end(count, spike):
    curve = Curve(peaks=True)
    for step in range(count):
        curve.add(step, 9 if step == spike % count else 1)
    assert len(curve.points) <= 400
    assert (curve.points[-1][0], max(value for _, value in curve.points)) == (count - 1, 9)


def test_tensorboard_reads_the_log_of_a_resumed_run(tmp_path, monkeypatch):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = toy_config(tmp_path, tensorboard=True)
    for steps in (2, 4):
        scrimp.train(replace(config, steps=steps))
    board = reading.EventAccumulator(str(config.out / "tensorboard")).Reload()
    logged = {event["step"]: event["loss"] for event in events(config.out)}
    assert {e.step: e.value for e in board.Scalars("update/loss")} == pytest.approx(logged)
    assert len(board.Scalars("validation/directions/en-fr/bleu")) == 2
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(scrimp.InputError, match="pip install"):
        scrimp.train(config)
