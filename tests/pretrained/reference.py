"""What transformers itself does with a folder, and scrimp's runs on the same folders."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file

from scrimp import TrainConfig
from scrimp.text._reading import clean
from tests.pretrained.folders import inputs, write_text
from tests.support import last_checkpoint

EN_FR = {"source": "en", "target": "fr"}


def config_for(parent, folder, **changes):
    """Four updates with no validation, so that the run keeps its last weights."""
    Path(folder).mkdir(exist_ok=True)
    settings = {"steps": 4, "holdout": 0, "batch_sentences": 6, "lr": 1e-3, "warmup": 0}
    config = TrainConfig(
        train=write_text(folder),
        init=parent,
        out=Path(folder, "run"),
        device="cpu",
        cooldown=0.0,
        **settings,
    )
    return replace(config, **changes)


def limit_of(translator, line, source="en"):
    """The most tokens that scrimp writes for a line."""
    side = translator._backend.tokenizer.side(source, target=False)
    return translator._lines._most_steps(
        len(side.add_special_tokens(side.encode_all([line], None)[0]))
    )


def generated(folder, family, lines, limits, prefix="", **options):
    model, found = hf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32), []
    tokenizer, batch, forcing = inputs(folder, family, [prefix + line for line in lines], **options)
    forced = int("forced_bos_token_id" in forcing or family == "bart")
    rows = model.generate(
        **batch,
        **forcing,
        num_beams=1,
        max_new_tokens=max(limits) + forced,
        forced_eos_token_id=None,
    )
    for ids, limit in zip(rows.tolist(), limits, strict=True):
        found.append(clean(tokenizer.decode(ids[1 + forced :][:limit], skip_special_tokens=True)))
    return found


def state_of(run):
    return load_file(last_checkpoint(run))


def assert_same_model(first, second, **tolerances):
    """Attention's key bias has no gradient but rounding, which Adam magnifies."""
    first, second = (load_file(Path(run, "model.safetensors")) for run in (first, second))
    assert first.keys() == second.keys()
    for name in (name for name in first if "k_proj.bias" not in name):
        gap, size = (first[name] - second[name]).norm(), first[name].norm()
        assert gap <= tolerances.get("relative", 2e-5) * size, name
