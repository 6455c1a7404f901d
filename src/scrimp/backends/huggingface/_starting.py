"""How a run gets its tokenizer and its first weights. Only rank 0 reads the parent."""

import logging
from typing import Any

from scrimp.backends.huggingface._files import json_in
from scrimp.backends.huggingface._generation import Generation
from scrimp.backends.huggingface._model import loading
from scrimp.backends.huggingface._modules import token_tables
from scrimp.backends.huggingface._pretrained import Pretrained
from scrimp.backends.huggingface._saved_model import only_direction, trained_directions
from scrimp.backends.huggingface._tensors import start_rows
from scrimp.backends.huggingface.tokenizing._correcting import corrected
from scrimp.backends.huggingface.tokenizing._extending import (
    Extension,
    extended,
)
from scrimp.backends.huggingface.tokenizing._languages import (
    is_language,
    is_same_language,
)
from scrimp.backends.huggingface.tokenizing._loading import (
    has_vocabulary,
    require_subwords,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import (
    PretrainedTokenizer,
)
from scrimp.distributed._group import Ranks
from scrimp.errors import InputError
from scrimp.memory._allocator import trim_heap
from scrimp.memory.storage._store import Store
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._parallel import listed
from scrimp.text._sources import UNNAMED, Direction

_log = logging.getLogger("scrimp")
_SAMPLED_ROWS = 512  # of an embedding, for the mean and the spread that a new row starts from
_SEEDS = 2**62  # a seed below this, and the next one, fit torch's generator


class Start:
    """The small files that a run starts from. `reads_text` says whether its text is at hand."""

    def __init__(self, run: ResolvedRun, ranks: Ranks, *, resuming: bool, reads_text: bool) -> None:
        config = run.config
        self._run = run
        self.name = str(config.init)
        self.source: Pretrained | None = None
        extension = Extension({}, {}, {})
        trained: list[Direction] = []
        with ranks.together():
            if ranks.is_rank_zero:
                folder = config.out if resuming else config.init
                self.source = Pretrained.find(folder or "")
                trained = trained_directions(self.source)
                if resuming:
                    extension = Extension(self.source.run_files(), {}, {})
                else:
                    extension = self._from_parent(self.source, reads_text=reads_text)
        trained = ranks.broadcast(trained)
        names, *added = ranks.broadcast([list(extension.files), *extension[1:]])
        files = {name: ranks.broadcast_bytes(extension.files.get(name, b"")) for name in names}
        self._extension = Extension(files, *added)
        self.config = json_in(files, "config.json")

        self.tokenizer: PretrainedTokenizer | None = None
        with ranks.together():
            if reads_text or has_vocabulary(files):  # a plan needs only the config
                self.tokenizer = PretrainedTokenizer(files, self.name, config.prefix, trained)
                self._extension.check(self.tokenizer)
            if self.tokenizer and reads_text:
                if ranks.is_rank_zero:
                    _check_languages(run, self.tokenizer)
                if not resuming:
                    self.tokenizer.keep_codes_for_run(run.objectives.directions)

    def start_new_rows(self, model: Any, store: Store) -> None:
        """Start a new code like the model's own codes, and a character like any token."""
        assert self.tokenizer is not None
        codes = self.tokenizer.codes
        seed = self._run.config.seed % _SEEDS
        source_embedding, target_embedding, head = token_tables(model)
        # Tables that are tied are one key.
        tables = {
            source_embedding: self._extension.source,
            target_embedding: self._extension.target,
            head: self._extension.target,
        }
        for table, new in tables.items():
            if not new:
                continue
            first = min(new.values())
            usual = list(range(0, first, max(1, first // _SAMPLED_ROWS)))
            old_codes = [index for index in codes.values() if index < first]
            new_characters = [new[token] for token in new if token not in codes]
            new_codes = [new[token] for token in new if token in codes]
            start_rows(table, store, new_characters, usual, seed)
            start_rows(table, store, new_codes, old_codes or usual, seed + 1)

    def _from_parent(self, parent: Pretrained, *, reads_text: bool) -> Extension:
        files = parent.run_files()
        require_subwords(files, self.name)
        with loading(self.name):
            generation = Generation(corrected(files, self.name))
            generation.prepare_for_training()
            files = generation.files()
        added = self._run.config.add_language
        if not added or not reads_text:
            return Extension(files, {}, {})
        extension = extended(PretrainedTokenizer(files, self.name), added, self._run.objectives)
        trim_heap()  # of that tokenizer, before the next is loaded
        return extension


def _check_languages(run: ResolvedRun, tokenizer: PretrainedTokenizer) -> None:
    directions = run.objectives.directions
    for source, target in directions:
        tokenizer.side(source, target=False)
        if tokenizer.tags_targets:
            tokenizer.code(target)
    has_choice_of_targets = len({source for source, _ in directions}) < len(directions)
    if has_choice_of_targets and not tokenizer.tags_targets:
        raise InputError(
            f"{tokenizer.name} has no code by which to choose a target language, so one run "
            f"cannot learn {listed(directions)}. Train one run for each target."
        )
    made_for = only_direction(tokenizer)
    sides = [pair for each in directions for pair in zip(each, made_for, strict=True)]
    if any(_is_other_language(trained, stated) for trained, stated in sides):
        _log.warning(
            f"{tokenizer.name} translates {listed([made_for])}, and this run trains "
            f"{listed(directions)}. Check the order of the files."
        )


def _is_other_language(trained: str, stated: str) -> bool:
    are_both_known = stated not in UNNAMED and is_language(trained)
    return are_both_known and not is_same_language(trained, stated)
