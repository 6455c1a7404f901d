import random

import pytest

import scrimp
from tests.support import toy_config

WORDS = {"dog": "chien", "cat": "chat", "man": "homme", "sees": "voit", "runs": "court"}
WORDS |= {"big": "grand", "old": "vieux", "and": "et", "here": "ici", "eats": "mange"}


@pytest.fixture(scope="session")
def french(tmp_path_factory):
    """A run that translates short sentences word for word, and has seen nothing else."""
    folder, rng = tmp_path_factory.mktemp("french"), random.Random(0)
    sentences = [
        (rng.sample(list(WORDS), rng.randint(1, 5)), rng.choice(["", ".", "."]))
        for _ in range(3000)
    ]
    for name, spell in ("a.en", str), ("a.fr", WORDS.get):
        lines = (" ".join(map(spell, words)).capitalize() + end for words, end in sentences)
        (folder / name).write_text("\n".join(lines))
    settings = {"steps": 600, "lr": 0.01, "warmup": 30, "cooldown": 0.5, "dropout": 0.0}
    text = {"train": [folder / "a.en", folder / "a.fr"], "valid": (), "tokens": "unigram"}
    scrimp.train(toy_config(folder, **settings, **text, batch_tokens=256, save_every=600))
    return folder / "run"
