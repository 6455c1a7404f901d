"""A run's Transformer as the compiled search takes it. This module does not import torch."""

from scrimp.backends._inputs import TextStatistics
from scrimp.backends.compiled._model import SavedTransformer
from scrimp.backends.compiled._text import OwnText
from scrimp.backends.compiled._weights import Tensors
from scrimp.models.transformer._spec import SINUSOIDS, TransformerSpec, sinusoids
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._vocabulary import Vocabulary


def saved_transformer(run: ResolvedRun, folder: RunFolder) -> SavedTransformer:
    statistics = TextStatistics.of(folder)
    vocabulary = Vocabulary(Vocabulary.read_model(folder.vocab), run.text.tokens)
    spec = run.spec(len(vocabulary))
    assert isinstance(spec, TransformerSpec)
    matrices = frozenset(name for name, shape in spec.shapes.items() if len(shape) == 2)
    return SavedTransformer(
        text=OwnText(vocabulary, run.objectives.directions, run.limits),
        statistics=statistics,
        network=lambda direction: spec.toward(direction).network,
        file=folder.model,
        tensors=Tensors(spec.shapes, matrices),
        way_out=FOREIGN_FILE,
        computed={SINUSOIDS: sinusoids(run.limits.generated, spec.dim)},
    )
