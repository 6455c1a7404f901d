"""A run's training objectives: parallel text, denoising and back-translation."""

import logging
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, permutations
from typing import Any

from scrimp.errors import InputError
from scrimp.optim._loss_weight import LossWeight
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig
from scrimp.settings._text_files import TextFiles
from scrimp.text._holdout import Holdout, Pair
from scrimp.text._monolingual import MonolingualText, by_language
from scrimp.text._parallel import ParallelText, unnamed_language
from scrimp.text._sources import UNNAMED, Direction

Route = tuple[str, ...]  # languages, such as ("fr", "en", "fr")

_log = logging.getLogger("scrimp")
# Maps the length of a route to the settings for its objective's directions and loss weight.
_KINDS = {
    2: ("para_directions", "lambda_xe_para"),
    1: ("mono_directions", "lambda_xe_mono"),
    3: ("pivo_directions", "lambda_xe_otfd"),
}
_NOISE = {"word_shuffle": 3.0, "word_dropout": 0.1, "word_blank": 0.1}
_WORD_SWAP = 0.7
_MOST_LANGUAGES = 256
_LONGEST_NAME = 64
# Back-translation starts once the model's output is useful, and then outweighs denoising.
_DENOISING_WEIGHT = "0:1,1000:1,3000:0.1"
_BACK_TRANSLATION_WEIGHT = "0:0,400:0,500:1"


@dataclass(frozen=True)
class Objective:
    """One training objective and its loss weight.

    The route `en` denoises English, `en-fr` trains on parallel text, and `fr-en-fr` back-translates
    French.
    """

    route: Route
    weight: LossWeight

    @property
    def name(self) -> str:
        return "-".join(self.route)

    @property
    def denoises(self) -> bool:
        return len(self.route) == 1

    @property
    def generated(self) -> Direction | None:
        """The direction in which back-translation generates sources, or else None."""
        return (self.route[0], self.route[1]) if len(self.route) == 3 else None

    @property
    def trained(self) -> Direction:
        """The direction in which the loss is computed."""
        return self.route[-2:][0], self.route[-1]

    @property
    def text(self) -> Route:
        """The language of its monolingual text, or the direction of its parallel text."""
        first = self.route[0]
        last = self.route[-1]
        is_monolingual = first == last and len(self.route) != 2
        return (first,) if is_monolingual else (first, last)


class Objectives:
    """The objectives that a run's settings name or imply, and their text."""

    def __init__(self, config: TrainConfig, files: TextFiles) -> None:
        self._config = config
        self._files = files
        train = files.train
        self._pairs = train.by_direction()
        named = train.direction() != UNNAMED
        self._lines = by_language(config.mono, files.reading, others_named=named)
        if config.train and not named and not set(UNNAMED) >= self._lines.keys():
            raise unnamed_language(train.files[0])
        if not config.train and not config.mono:
            self._infer_languages()
        self._languages = dict.fromkeys([*self._lines, *chain.from_iterable(self._pairs)])
        if len(self._languages) > _MOST_LANGUAGES:
            raise InputError(
                f"There are {len(self._languages)} languages, and the limit is {_MOST_LANGUAGES}. "
                "Train on fewer."
            )
        self.all: list[Objective] = []
        for length, (_, setting) in _KINDS.items():
            weight = _weight(config, setting, default=1)
            self.all += [Objective(route, weight) for route in self._routes(length)]
        self._check_weights()

    def _check_weights(self) -> None:
        """Refuse a setting that no objective would use, and a run that would learn nothing."""
        config = self._config
        need_mono = [*_NOISE, "word_swap", "lambda_xe_mono"]
        if not any(each.generated for each in self.all):
            need_mono.append("lambda_xe_otfd")
        idle = [name for name in need_mono if not _weight(config, name, default=0).is_zero]
        if idle and config.train and not config.mono:
            raise InputError(
                f"{flag(idle[0])} applies to monolingual text, and there is none. "
                "Add --mono FILES, or drop it."
            )
        if all(objective.weight.is_zero for objective in self.all):
            raise InputError(
                "There is nothing to learn: every objective has no direction or a weight of 0. "
                "Raise --lambda-xe-para, --lambda-xe-mono or --lambda-xe-otfd."
            )

    @cached_property
    def used(self) -> list[Direction]:
        """Every direction in which the model runs during training."""
        found = (d for each in self.all for d in (each.generated, each.trained) if d)
        return list(dict.fromkeys(found))

    @cached_property
    def directions(self) -> list[Direction]:
        """The directions in which the model learns to translate."""
        denoised = [each.route[0] for each in self.all if each.denoises]
        found = [(a, b) for a, b in self.used if a != b or (a, b) in self._pairs]
        return list(dict.fromkeys([*found, *permutations(denoised, 2)])) or self.used

    @property
    def one_way(self) -> bool:
        """Whether parallel text is read only in the direction in which it was given."""
        return len(self.directions) == 1 and self._config.para_directions is None

    @property
    def round_trips(self) -> list[Direction]:
        """The outward direction of each round trip that monolingual text can take."""
        known = dict.fromkeys(self.directions)
        return [(a, b) for a, b in known if (a,) in self.texts and a != b and (b, a) in known]

    @cached_property
    def texts(self) -> list[Route]:
        return list(dict.fromkeys(each.text for each in self.all))

    @property
    def unused(self) -> list[str]:
        """The names of the texts that were given but that no objective reads."""
        read = {route for text in self.texts for route in (text, text[::-1])}
        given = [*self._pairs, *((language,) for language in self._lines)]
        return ["-".join(route) for route in given if route not in read]

    def check_active(self, updates: int) -> None:
        """Warn of each objective that starts after the run ends. Raise if all of them do."""
        idle = [each for each in self.all if each.weight.is_zero_until(updates)]
        if len(idle) == len(self.all):
            raise InputError(
                f"Every objective has a weight of 0 in all {updates} updates. Train for longer, or "
                "raise --lambda-xe-para, --lambda-xe-mono or --lambda-xe-otfd."
            )
        for each in idle:
            if not each.weight.is_zero:
                _log.warning(
                    f"The run ends at update {updates}, before {each.name} begins "
                    f"({flag(_KINDS[len(each.route)][1])} {each.weight})."
                )

    def whole_text(self, route: Route) -> Iterable[tuple[str, ...]]:
        """Return all the examples that were given for a language or a direction."""
        if len(route) == 1:
            return self._lines[route[0]]
        source, target = route
        return self._pairs.get((source, target)) or self._pairs[target, source].swapped()

    def text(self, route: Route) -> Iterable[tuple[str, ...]]:
        """Return the same but for the pairs of `--holdout`, to be read once."""
        return (example for example in self.whole_text(route) if not self.holds_out(example))

    def holds_out(self, example: tuple[str, ...]) -> bool:
        return any(example in holdout for holdout in self.holdouts.values())

    @cached_property
    def holdouts(self) -> dict[Direction, Holdout]:
        """The pairs that `--holdout` takes from each direction that has files."""
        count = self._config.holdout
        if not count or not self._config.train:
            return {}
        by_source = self._files.separates_by_source
        return {way: Holdout(text, count, by_source=by_source) for way, text in self._pairs.items()}

    def validation(self) -> dict[Direction, Iterable[Pair]]:
        """Return the validation text by direction, reversed too if the model goes both ways."""
        places = self.directions
        if not self.one_way:
            places = list(dict.fromkeys([*places, *((b, a) for a, b in places)]))
        given: dict[Direction, Iterable[Pair]] = {**self._files.valid.sorted_into(places)}
        given |= self.holdouts
        found = {(b, a): _Swapped(text) for (a, b), text in given.items()} | given
        return {direction: found[direction] for direction in self.directions if direction in found}

    def defaults(self) -> dict[str, Any]:
        """Return the value that `--mono` implies for each setting that was not given."""
        config = self._config
        if not self._lines:
            return {}
        unaided = not self._pairs and not config.pretrained_emb and len(self._lines) > 1
        found: dict[str, Any] = _NOISE | {
            "word_swap": _WORD_SWAP if unaided else 0.0,
            "lambda_xe_mono": _DENOISING_WEIGHT,
            "lambda_xe_otfd": _BACK_TRANSLATION_WEIGHT,
        }
        for length, (name, _) in _KINDS.items():
            names = [each.name for each in self.all if len(each.route) == length]
            if names:
                found[name] = ",".join(names)
        return {name: value for name, value in found.items() if getattr(config, name) is None}

    def _routes(self, length: int) -> list[Route]:
        """Return the routes of one kind of objective, from its setting or else by default."""
        name = _KINDS[length][0]
        given = getattr(self._config, name)
        if given is not None:
            words = (word.strip() for word in given.split(",") if word.strip())
            return list(dict.fromkeys(self._checked(word, length, flag(name)) for word in words))
        if length == 1:
            return [(language,) for language in self._lines]
        if length == 3:
            return [(a, b, a) for a in self._lines for b in self._languages if a != b]
        # Back-translation needs a model that goes both ways.
        back = []
        if self._lines:
            back = [(b, a) for a, b in self._pairs]
        return list(dict.fromkeys([*self._pairs, *back]))

    def _checked(self, word: str, length: int, option: str) -> Route:
        """Parse `word` as a route of `length` languages, and check that its text was given."""
        route: Route | None = tuple(word.split("-"))
        if not route or len(route) != length or not all(map(self._languages.__contains__, route)):
            folded = {language.lower(): language for language in self._languages}
            in_any_case = (
                tuple(map(folded.__getitem__, r)) for r in _readings(word.lower(), folded)
            )
            routes = chain(_readings(word, self._languages), in_any_case)
            route = next((each for each in routes if len(each) == length), None)
        if route is None or (length == 3 and route[1] in (route[0], route[2])):
            first, second = [*self._languages, "xx"][:2]
            raise InputError(
                f"{option} has {word!r}, which is not a direction in this run's languages "
                f"({', '.join(self._languages)}). Write it like "
                f"{'-'.join((first, second, first)[:length])}, with commas between several."
            )
        text = Objective(route, LossWeight(())).text
        if len(text) == 1 and text[0] not in self._lines:
            raise InputError(f"{option} has {word}, which needs --mono {text[0]}:FILE. Add one.")
        if len(text) == 2 and not {text, text[::-1]} & self._pairs.keys():
            raise InputError(
                f"{option} has {word}, which needs pairs of {text[0]} and {text[1]}. "
                "Add them to --train."
            )
        return route

    def _infer_languages(self) -> None:
        """Infer the languages from the other settings, for a `scrimp plan` with no files."""
        config = self._config

        def routes(*settings: str | None) -> list[list[str]]:
            words = ",".join(filter(None, settings)).replace(" ", "").split(",")
            return [word.split("-") for word in words if word]

        languages = [r[0] for r in routes(config.pivo_directions, config.mono_directions)]
        languages += [r[1] for r in routes(config.pivo_directions) if len(r) > 1]
        pairs = [(r[0], r[-1]) for r in routes(config.para_directions)]
        if not languages and not pairs:
            if (config.share_enc, config.share_dec) == (None, None):
                pairs = [UNNAMED]
            else:
                languages = list(UNNAMED)
        self._pairs = dict.fromkeys(pairs, ParallelText((), config.encoding))
        self._lines = dict.fromkeys(languages, MonolingualText((), self._files.reading))


@dataclass(frozen=True)
class _Swapped:
    text: Iterable[Pair]

    def __iter__(self) -> Iterator[Pair]:
        return ((target, source) for source, target in self.text)


def _weight(config: TrainConfig, name: str, default: int) -> LossWeight:
    given = getattr(config, name)
    return LossWeight.parse(str(default if given is None else given))


def _readings(word: str, languages: Container[str], most: int = 3) -> Iterator[Route]:
    """Yield each way to split `word` into languages, whose names may have a hyphen (pt-BR)."""
    if word in languages:
        yield (word,)
    if most == 1:
        return
    for hyphen in re.finditer("-", word[:_LONGEST_NAME]):
        at = hyphen.start()
        if word[:at] in languages:
            rests = _readings(word[at + 1 :], languages, most - 1)
            yield from ((word[:at], *rest) for rest in rests)
