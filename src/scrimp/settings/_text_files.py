"""The text files that a run's settings name, with the language of each."""

from collections.abc import Sequence

from scrimp.settings._config import TrainConfig
from scrimp.settings._values import column_names
from scrimp.text._parallel import ParallelText
from scrimp.text._rules import RULES, TextRules
from scrimp.text._sources import UNNAMED, Reading, TextFile


class TextFiles:
    """The files of `--train`, `--valid` and `--mono`. Creating it reads tabular files' headers."""

    def __init__(self, config: TrainConfig, rules: TextRules = RULES) -> None:
        reading = Reading(config.encoding, column_names(config.columns), rules, config.header)
        self.reading = reading
        # A tabular file is read in the languages of the run's other files, if it has them.
        held_out = [TextFile.named(file, rules).language or "" for file in config.valid[:2]]
        languages = held_out if len(held_out) == 2 and all(held_out) else []
        self.train = ParallelText.named(config.train, "--train", reading, languages)
        languages = [language for language in self.train.direction() if language not in UNNAMED]
        self.valid = ParallelText.named(config.valid, "--valid", reading, languages)
        # A tabular file is listed twice, as source and as target.
        self.by_setting: dict[str, Sequence[TextFile]] = {
            "train": self.train.files,
            "valid": self.valid.files,
            "mono": [TextFile.named(name, rules) for name in config.mono],
        }

    @property
    def separates_by_source(self) -> bool:
        """Whether validation's sources stay out of training. An older run keeps the text it had."""
        return self.reading.rules.separates_by_source
