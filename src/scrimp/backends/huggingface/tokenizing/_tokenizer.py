"""A pretrained model's tokenizer, through transformers."""

from collections.abc import Sequence
from typing import Any

from scrimp.backends.huggingface._files import Files, as_json, json_in
from scrimp.backends.huggingface._generation import Generation
from scrimp.backends.huggingface._model import config_of, loading
from scrimp.backends.huggingface.families._family import BYTE_SUBWORDS
from scrimp.backends.huggingface.families._registry import family_of_config
from scrimp.backends.huggingface.tokenizing._coded import (
    ANY_LENGTH,
    CodedTokenizer,
    Conventions,
    limits_within,
)
from scrimp.backends.huggingface.tokenizing._loading import loaded_tokenizer
from scrimp.backends.huggingface.tokenizing._trained_codes import CODES_KEY, first_codes
from scrimp.errors import InputError
from scrimp.planner._planner import Limits
from scrimp.text._reading import clean
from scrimp.text._sources import Direction


class PretrainedTokenizer(CodedTokenizer):
    """The `Tokenizer` of the model whose small files are `files`. Errors call that model `name`.

    `trained` has the directions in which scrimp has trained or exported the model.
    """

    def __init__(
        self, files: Files, name: str, prefix: str | None = None, trained: Sequence[Direction] = ()
    ) -> None:
        self._files = files
        self.theirs = theirs = loaded_tokenizer(files, name)
        self.config = config_of(json_in(files, "config.json"), name)
        self.family = family_of_config(self.config)
        with loading(name):
            self.generation = Generation(files)
        self.form = self.family.code_form(theirs)
        super().__init__(self._conventions(name), name, prefix)
        self.trained_codes = self._codes_of_training(trained)
        # Text that looks like a special token stays text, unless added words would be split too.
        added = theirs.added_tokens_decoder.values()
        self.splits_special_tokens: bool = (
            theirs.is_fast or theirs.split_special_tokens or all(t.special for t in added)
        )

    def files(self) -> Files:
        return self._files

    def keep_codes_for_run(self, directions: Sequence[Direction]) -> None:
        """List a new run's codes in its config.json, unless they follow without that."""
        codes = {name: self.code(name) for name in self._tagged(directions)}
        is_listed = CODES_KEY in json_in(self._files, "config.json")
        # An unchanged config.json can be restored from the model that the run started from.
        if is_listed or codes != first_codes(codes, self.codes):
            self._list_codes(codes)

    def keep_codes_for_export(self) -> None:
        """Make config.json give every language the code that it has now."""
        if self.codes:
            self._list_codes({})

    def split(self, lines: list[str], *, target: bool) -> list[list[int]]:
        # Other tokenizers take a target as plain text, or they would need to be told its language.
        is_apart = target and self.family.has_target_tokenizer
        keyword = "text_target" if is_apart else "text"
        found: list[list[int]] = self.theirs(
            **{keyword: lines},
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
            split_special_tokens=self.splits_special_tokens,
        ).input_ids
        return found

    def decode(self, ids: Sequence[int]) -> str:
        known = self.family.decodable(self.theirs, ids)
        return clean(self.theirs.decode(known, skip_special_tokens=True))

    def subword(self, index: int) -> str:
        return str(self.theirs.convert_ids_to_tokens(index) or "")

    def vocabulary(self, *, target: bool) -> dict[str, int]:
        """Return the id of every token on one side."""
        own = self.family.target_vocabulary(self.theirs) if target else None
        if own is not None:
            return own
        return {**self.theirs.get_vocab(), **self.codes}

    def _conventions(self, name: str) -> Conventions:
        theirs = self.theirs
        family = self.family
        end = theirs.eos_token_id
        pad = self.config.pad_token_id
        if end is None or pad is None:
            raise InputError(f"{name} has no end token or no padding token. Restore its own files.")
        codes = self._codes()
        if hasattr(theirs, "src_lang") and not codes:
            raise InputError(f"The tokenizer of {name} has lost its language codes. Restore it.")
        before, after = self._usual_special_tokens()
        if after[-1:] != [end] and not codes:
            after.append(end)
        start = self.generation.start
        if start is None:
            start = pad if family.starts_from_padding else end
        return Conventions(
            family=family.name,
            source_rows=int(self.config.vocab_size),
            target_rows=family.target_rows(self.config),
            positions=_positions(self.config),
            end=end,
            pad=pad,
            unknown=theirs.unk_token_id,
            unlearned=[theirs.unk_token_id, *self._byte_ids()],
            before=before,
            after=after,
            codes=codes,
            source_ends_with_code=family.ends_with_code(theirs, target=False),
            target_ends_with_code=family.ends_with_code(theirs, target=True),
            starts_from_code=family.starts_from_code(theirs),
            start=start,
            forced=self.generation.forced,
            banned=[token for token in self.generation.banned if token != end],
        )

    def _tagged(self, directions: Sequence[Direction]) -> list[str]:
        """Return the languages of these directions that the model is told by a code."""
        names = [source for source, _ in directions if self.tags_sources]
        return names + [target for _, target in directions if self.tags_targets]

    def _codes_of_training(self, trained: Sequence[Direction]) -> dict[str, str]:
        listed = json_in(self._files, "config.json").get(CODES_KEY)
        if listed is None:
            return first_codes(self._tagged(trained), self.codes)
        if not isinstance(listed, dict) or not all(str(c) in self.codes for c in listed.values()):
            raise InputError(
                f"{CODES_KEY} in the config.json of {self.name} does not give codes that its "
                "tokenizer has. Restore the model's own files."
            )
        return listed

    def _list_codes(self, codes: dict[str, str]) -> None:
        config = json_in(self._files, "config.json") | {CODES_KEY: self.trained_codes | codes}
        self._files = self._files | {"config.json": as_json(config)}

    def _byte_ids(self) -> list[int]:
        """Return the ids that spell, in bytes, the characters that have no subword."""
        if not self.theirs.is_fast:
            return []
        found = map(self.theirs.backend_tokenizer.token_to_id, BYTE_SUBWORDS)
        return [index for index in found if index is not None]

    def _usual_special_tokens(self) -> tuple[list[int], list[int]]:
        """Return the tokens that transformers puts before and after a sentence."""
        plain = self.theirs("a", add_special_tokens=False).input_ids
        whole = self.theirs("a", add_special_tokens=True).input_ids
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(plain)] == plain)
        return whole[:start], whole[start + len(plain) :]

    def _codes(self) -> dict[str, int]:
        if self.form is None:
            return {}
        tokens = self.family.possible_codes(self.theirs)
        codes = sorted(filter(self.form.matches, tokens))
        return {code: tokens[code] for code in codes if tokens[code] < self.config.vocab_size}


def limits_of(config: Any, max_len: int, prefix: str | None) -> Limits:
    return limits_within(_positions(config), max_len, prefix)


def _positions(config: Any) -> int:
    return int(getattr(config, "max_position_embeddings", ANY_LENGTH))
