"""Models from the hub, by name."""

import pytest
import transformers as hf

import scrimp
from tests.pretrained.reference import generated, limit_of

pytestmark = pytest.mark.downloads
PREFIX = "translate English to German: "
PAIRS = {
    "The house is small.": "Das Haus ist klein.",
    "Two dogs play in the snow.": "Zwei Hunde spielen im Schnee.",
    "Where is the station?": "Wo ist der Bahnhof?",
}


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_model_translates_as_in_transformers_and_is_fine_tuned(name, tmp_path):
    translator = scrimp.Translator.load(name, device="cpu", prefix=PREFIX)
    limits = [limit_of(translator, line) for line in PAIRS]
    assert translator.translate(PAIRS, beam=1, raw=True) == generated(
        name, "t5", list(PAIRS), limits, PREFIX
    )

    (text := tmp_path / "pairs.tsv").write_text(
        "en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS.items())
    )
    config = scrimp.TrainConfig(
        train=[text],
        valid=[text],
        init=name,
        out=tmp_path / "run",
        prefix=PREFIX,
        steps=2,
        device="cpu",
    )
    result = scrimp.train(config)
    assert result.best["loss"] < result.start["loss"]
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(config.out)
    assert (model.lm_head.weight is model.shared.weight) == ("flan" not in name)
