"""A pretrained model's tokenizer, with the special tokens that its family puts around text."""

import copy
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.backends.huggingface._files import Files, as_json, json_in
from scrimp.backends.huggingface._fine_tuning import special_tokens
from scrimp.backends.huggingface._generation import Generation
from scrimp.backends.huggingface._model import config_of, loading
from scrimp.backends.huggingface.families._family import BYTE_SUBWORDS
from scrimp.backends.huggingface.families._registry import family_of_config
from scrimp.backends.huggingface.tokenizing._languages import code_for, spelled_as
from scrimp.backends.huggingface.tokenizing._loading import loaded_tokenizer
from scrimp.backends.huggingface.tokenizing._trained_codes import CODES_KEY, first_codes
from scrimp.errors import InputError
from scrimp.planner._planner import Limits
from scrimp.text._reading import clean
from scrimp.text._sources import UNNAMED, Direction
from scrimp.text._tokenizer import ENCODE_CHARS, WORD_STARTS, Ids, in_parts, stretches

_ANY_LENGTH = 2**30  # the positions of a model that has no table of them


class PretrainedTokenizer:
    """The `Tokenizer` of the model whose small files are `files`. Errors call that model `name`.

    `trained` has the directions in which scrimp has trained or exported the model.
    """

    def __init__(
        self, files: Files, name: str, prefix: str | None = None, trained: Sequence[Direction] = ()
    ) -> None:
        self._files = files
        self.name = name
        self.prefix = prefix or ""
        self.theirs = theirs = loaded_tokenizer(files, name)
        self.config = config_of(json_in(files, "config.json"), name)
        self.family = family_of_config(self.config)
        with loading(name):
            self.generation = Generation(files)

        self.end = theirs.eos_token_id
        self.pad = self.config.pad_token_id
        self.unknown = theirs.unk_token_id
        self.blank = self.unknown
        if self.end is None or self.pad is None:
            raise InputError(f"{name} has no end token or no padding token. Restore its own files.")

        self.form = self.family.code_form(theirs)
        self.codes = self._codes()  # the id of each language's token
        if hasattr(theirs, "src_lang") and not self.codes:
            raise InputError(f"The tokenizer of {name} has lost its language codes. Restore it.")
        self._trained_codes = self._codes_of_training(trained)
        self._unlearned = {self.unknown, *self._byte_ids()}
        # Text that looks like a special token stays text, unless added words would be split too.
        added = theirs.added_tokens_decoder.values()
        self._splits = (
            theirs.is_fast or theirs.split_special_tokens or all(t.special for t in added)
        )

        # `side` changes these in a copy.
        self._is_target = False
        self._glued = ""  # the end of the prefix, which is encoded together with the text
        self._before, self._after = self._usual_special_tokens()
        if self._after[-1:] != [self.end] and not self.codes:
            self._after.append(self.end)

    def __len__(self) -> int:
        return int(self.config.vocab_size)

    def files(self) -> Files:
        return self._files

    def code(self, language: str) -> str:
        """Return the model's own token for a language."""
        if language in UNNAMED:
            raise InputError(
                f"{self.name} knows several languages, so it must be told which these are. Name "
                "the files like en:FILE fr:FILE, or translate with --from and --to."
            )
        same_names = spelled_as(language, self._trained_codes)
        if same_names and not spelled_as(language, self.codes):
            return self._trained_codes[same_names[0]]
        return code_for(language, self.codes)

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

    @property
    def tags_sources(self) -> bool:
        """Whether a source has its own language's code."""
        return bool(self.codes) and self.family.has_source_codes

    @property
    def tags_targets(self) -> bool:
        """Whether the model needs the target's code, and the prefix does not give it."""
        return bool(self.codes) and not self.family.has_target_code(self.prefix)

    def side(self, language: str, *, target: bool) -> "PretrainedTokenizer":
        side = copy.copy(self)
        side._is_target = target
        if self.tags_sources:
            code = self.codes[self.code(language)]
            if self.family.ends_with_code(self.theirs, target=target):
                side._before = []
                side._after = [self.end, code]
            else:
                side._before = [code]
                side._after = [self.end]
        if self.prefix and not target:
            # The prefix's last word, or its last space, may share a subword with the text.
            head, side._glued = re.findall(r"(?s)(.*?)(\s?\S*)$", self.prefix)[0]
            side._before = side._before + side._encoded([head])[0]
        return side

    def tagged(self, sources: Sequence[Ids], direction: Direction) -> list[Ids]:
        """Return the sources as the model takes them, after their `source_tag`."""
        tag = np.array(self.source_tag(direction), np.int32)
        return [np.concatenate([tag, source]) for source in sources]

    def source_tag(self, direction: Direction) -> list[int]:
        """Return the token by which a source tells the target language, if it needs one."""
        if self.tags_targets and not self.tags_sources:
            return [self.codes[self.code(direction[1])]]
        return []

    def prompt(self, direction: Direction) -> list[int]:
        """Return the decoder's start token, and then any token that it is forced to write."""
        start = self.generation.start
        forced = self.generation.forced
        if self.tags_sources:
            forced = self.codes[self.code(direction[1])]
            if self.family.starts_from_code(self.theirs):
                return [forced]
        if start is None:
            start = self.pad if self.family.starts_from_padding else self.end
        return [start] if forced is None else [start, forced]

    def encode_all(self, lines: Sequence[str], limit: int | None) -> list[list[int]]:
        if max(map(len, lines)) > ENCODE_CHARS:
            return [list(islice(self._ids(line), limit)) for line in lines]
        return [ids[:limit] for ids in self._encoded(list(map(self._with_glued, lines)))]

    def encode_parts(self, line: str, limit: int) -> Iterator[list[int]]:
        return in_parts(self._ids(line), limit, lambda ids: list(map(self.subword, ids)))

    def add_special_tokens(self, ids: Sequence[int]) -> list[int]:
        return [*self._before, *ids, *self._after]

    def decode(self, ids: Sequence[int]) -> str:
        known = self.family.decodable(self.theirs, ids)
        return clean(self.theirs.decode(known, skip_special_tokens=True))

    def subword(self, index: int) -> str:
        return str(self.theirs.convert_ids_to_tokens(index) or "")

    def lacks(self, ids: Sequence[int]) -> bool:
        return not self._unlearned.isdisjoint(ids)

    def banned_ids(self) -> list[int]:
        return [token for token in self.generation.banned if token != self.end]

    def word_starts(self) -> NDArray[np.bool_]:
        return np.array([self.subword(i).startswith(WORD_STARTS) for i in range(len(self))])

    def vocabulary(self, *, target: bool) -> dict[str, int]:
        """Return the id of every token on one side."""
        own = self.family.target_vocabulary(self.theirs) if target else None
        if own is not None:
            return own
        return {**self.theirs.get_vocab(), **self.codes}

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
        config = json_in(self._files, "config.json") | {CODES_KEY: self._trained_codes | codes}
        self._files = self._files | {"config.json": as_json(config)}

    def _byte_ids(self) -> list[int]:
        """Return the ids that spell, in bytes, the characters that have no subword."""
        if not self.theirs.is_fast:
            return []
        found = map(self.theirs.backend_tokenizer.token_to_id, BYTE_SUBWORDS)
        return [index for index in found if index is not None]

    def _with_glued(self, line: str) -> str:
        """An empty line stays empty, so that it is still told by its having no tokens."""
        return self._glued + line if line else line

    def _ids(self, line: str) -> Iterator[int]:
        texts = stretches(self._with_glued(line))
        return chain.from_iterable(self._encoded([text])[0] for text in texts)

    def _encoded(self, lines: list[str]) -> list[list[int]]:
        # Other tokenizers take a target as plain text, or they would need to be told its language.
        is_apart = self._is_target and self.family.has_target_tokenizer
        keyword = "text_target" if is_apart else "text"
        found: list[list[int]] = self.theirs(
            **{keyword: lines},
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
            split_special_tokens=self._splits,
        ).input_ids
        if max(chain.from_iterable(found), default=0) >= self._rows():
            raise InputError(
                f"The tokenizer of {self.name} has tokens that its model has no rows for. "
                "Restore the model's own files, or resize its embeddings."
            )
        return found

    def _rows(self) -> int:
        return self.family.target_rows(self.config) if self._is_target else len(self)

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
        return {code: tokens[code] for code in codes if tokens[code] < len(self)}


def limits_of(config: Any, max_len: int, prefix: str | None) -> Limits:
    """Return limits that leave the special tokens room among the model's positions."""
    positions = getattr(config, "max_position_embeddings", _ANY_LENGTH)
    most = positions - special_tokens(prefix)
    if most < 2:
        raise InputError(f"--prefix is too long for the model's {positions} positions.")
    usual = Limits.for_max_len(max_len)
    # A limit counts the end token, as `special_tokens` does too.
    trained = min(usual.trained, most + 1)
    searched = min(usual.searched, most + 1)
    generated = min(usual.generated, positions - 1)  # after a forced token
    return Limits(trained, trained, searched, searched, generated)
