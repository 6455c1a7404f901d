"""Installing the peers. None of them is ever a dependency of scrimp."""

import subprocess
import sys
from pathlib import Path

TORCH = ["torch==2.13.0"]  # first, so that no peer's range picks another version
RECIPES = {  # the arguments of each `pip install` in turn
    "marian": [["pymarian==1.12.42"]],
    "eole": [TORCH, [*TORCH, "eole==0.6.4", "aiohttp"]],
    "sockeye": [
        TORCH,
        ["numpy<2", "pyyaml", "sacrebleu", "packaging"],
        ["--no-deps", "sockeye==3.1.34"],
    ],
    "joeynmt": [
        TORCH,
        ["numpy<2", "pyyaml", "sacrebleu", "packaging", "importlib_metadata", "sentencepiece"],
        ["subword-nmt", "matplotlib", "tensorboard", "plotly", "numpy<2"],
        ["--no-deps", "joeynmt==2.3.0"],
    ],
}


def installed(name: str, root: Path) -> Path:
    """The `bin` folder of a peer's environment, which is made unless it is there."""
    folder, recipe = root.absolute() / name, RECIPES[name]
    mark = folder / "recipe.txt"
    if not mark.exists() or mark.read_text() != repr(recipe):
        print(f"Installing {name} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for words in recipe:
            subprocess.run([folder / "bin/pip", "install", "-q", *words], check=True)
        mark.write_text(repr(recipe))
    return folder / "bin"
