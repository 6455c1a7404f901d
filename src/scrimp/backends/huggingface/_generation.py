"""The tokens that a pretrained model's generation config forces and bans."""

from typing import Any

import transformers

from scrimp.backends.huggingface._files import Files, as_json, json_in
from scrimp.backends.huggingface.families._registry import family_of

_FILE = "generation_config.json"


class Generation:
    """The settings of `generate`. Older models have them in config.json, and some in both files."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._config = json_in(files, "config.json")
        self._family = family_of(self._config)
        self._settings: dict[str, Any] = self._config | json_in(files, _FILE)
        self.start: int | None = self._settings.get("decoder_start_token_id")
        self.forced: int | None = self._settings.get("forced_bos_token_id")
        self._words: list[list[int]] = list(self._settings.get("bad_words_ids") or [])
        # Whether the other tokens share the probability of the banned ones.
        self.renormalizes = self._settings.get("renormalize_logits") is True
        self._ban(self._family.untrained_token(self._config))

    @property
    def banned(self) -> list[int]:
        singles = [word[0] for word in self._words if len(word) == 1]
        return singles + list(self._settings.get("suppress_tokens") or [])

    def prepare_for_training(self) -> None:
        """Let the model write its forced token only where it is forced to, if its family needs."""
        if self._family.bans_forced_token_in_training:
            self._ban(self.forced)

    def files(self) -> Files:
        """Return the small files, with which transformers forces and bans as scrimp does."""
        if not self.banned or not self.renormalizes:
            return self._files
        # transformers takes nothing from config.json once there is a generation config.
        if _FILE in self._files:
            settings = json_in(self._files, _FILE)
        else:
            known = vars(transformers.GenerationConfig())  # type: ignore[no-untyped-call]
            settings = {key: value for key, value in self._config.items() if key in known}
        ours = {
            "decoder_start_token_id": self.start,
            "forced_bos_token_id": self.forced,
            "bad_words_ids": self._words,
            "suppress_tokens": self._settings.get("suppress_tokens"),
            "renormalize_logits": True,
        }
        changed = settings | {key: value for key, value in ours.items() if value not in (None, [])}
        if _FILE in self._files and changed == settings:
            return self._files
        return self._files | {_FILE: as_json(changed)}

    def _ban(self, token: int | None) -> None:
        """Ban a token before the softmax, as one that the model may be very fond of must be."""
        if token is None or token == self._settings.get("eos_token_id"):
            return
        if [token] not in self._words:
            self._words.append([token])
        self.renormalizes = True
