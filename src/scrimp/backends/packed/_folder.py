"""The files of a packed export, which docs/packed.md describes. This imports no torch."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from scrimp.backends._export_folder import CONFIG, FILES_KEY
from scrimp.backends._inputs import TextStatistics
from scrimp.backends.compiled._weights import Tensors
from scrimp.backends.packed._network import network_from
from scrimp.errors import InputError
from scrimp.memory._sizes import MIB
from scrimp.models._network import Network
from scrimp.text._sources import Direction
from scrimp.utils._files import file_crc32

FORMAT_VERSION = 1
VERSION_KEY = "scrimp_packed_version"  # in config.json, beside the checksums of the other files
MANIFEST = "packed.json"
WEIGHTS = "packed.safetensors"
OWN_SUBWORDS = "vocab.model"
FAST_SUBWORDS = "tokenizer.json"
PIECE_IDS = "pieces.json"
PIECE_MODELS = "source.spm", "target.spm", "sentencepiece.bpe.model"
FILES = CONFIG, MANIFEST, WEIGHTS, OWN_SUBWORDS, FAST_SUBWORDS, PIECE_IDS, *PIECE_MODELS
CLAIMED_FILES = *FILES, "config.toml"  # with which the folder would be taken for a run
WAY_OUT = "Copy the folder again, or export it again."
_LARGEST_FILE = 128 * MIB  # of those that are read whole


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What packed.json says."""

    directions: list[Direction]
    networks: list[Network]  # one for each direction, or one for all
    tensors: Tensors
    max_len: int
    statistics: TextStatistics
    text: dict[str, Any]  # the tokenizer's settings

    @property
    def is_pretrained(self) -> bool:
        return "conventions" in self.text

    def network(self, direction: Direction) -> Network:
        if len(self.networks) == 1:
            return self.networks[0]
        return self.networks[self.directions.index(direction)]

    def as_json(self) -> bytes:
        stored = {
            "directions": self.directions,
            "quantization": "int8" if self.tensors.is_int8 else "float32",
            "max_len": self.max_len,
            "length_ratio": self.statistics.length_ratio,
            "paragraphs": self.statistics.has_paragraphs,
            "text": self.text,
            "shapes": self.tensors.shapes,
            "matrices": sorted(self.tensors.matrices),
            "networks": list(map(asdict, self.networks)),
        }
        return json.dumps(stored).encode()

    @staticmethod
    def from_json(contents: bytes) -> "Manifest":
        stored = json.loads(contents)
        tensors = Tensors(
            shapes={name: tuple(shape) for name, shape in stored["shapes"].items()},
            matrices=frozenset(stored["matrices"]),
            is_int8=stored["quantization"] == "int8",
        )
        return Manifest(
            directions=[(source, target) for source, target in stored["directions"]],
            networks=[network_from(each, tensors) for each in stored["networks"]],
            tensors=tensors,
            max_len=int(stored["max_len"]),
            statistics=TextStatistics(float(stored["length_ratio"]), stored["paragraphs"]),
            text=stored["text"],
        )


def is_packed(folder: Path) -> bool:
    """Either file tells, so that a folder which has lost the other is called damaged."""
    return (folder / MANIFEST).exists() or (folder / WEIGHTS).exists()


class PackedFolder:
    """It gives out no file that does not have its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading(CONFIG):
            config = json.loads(self._contents(CONFIG))
            version = config[VERSION_KEY]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} is packed in format {version}, and this scrimp reads up to format "
                    f"{FORMAT_VERSION}. Upgrade scrimp."
                )
            self._checksums = dict(config[FILES_KEY])

    @cached_property
    def manifest(self) -> Manifest:
        with self.reading(MANIFEST):
            return Manifest.from_json(self.read(MANIFEST))

    def read(self, name: str) -> bytes:
        with self.reading(name):
            contents = self._contents(name)
            self._require_checksum(name, zlib.crc32(contents))
        return contents

    def checked_weights(self) -> Path:
        with self.reading(WEIGHTS):
            self._require_checksum(WEIGHTS, file_crc32(self.path / WEIGHTS))
        return self.path / WEIGHTS

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turn what a missing or malformed file raises into an error that names it."""
        path = self.path / name
        try:
            yield
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. {WAY_OUT}") from error
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is damaged ({reason}). {WAY_OUT}") from error

    def _contents(self, name: str) -> bytes:
        if name not in FILES:
            raise ValueError("a packed export has no such file")
        path = self.path / name
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is above the limit of {_LARGEST_FILE // MIB} MiB")
        return path.read_bytes()

    def _require_checksum(self, name: str, found: int) -> None:
        if found != self._checksums.get(name):
            raise ValueError(f"its checksum is not the one in {CONFIG}")
