"""A second backend that shares no model, optimizer, planner or tokenizer with the native one.

Its model maps each source byte to the target byte in the same place. Its tokenizer puts a language
token before each source, and its searches begin from a start token.
"""

from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F

from scrimp.backends._inputs import TextStatistics
from scrimp.backends._registration import Implementation
from scrimp.checkpoint._saving import Saved, load
from scrimp.distributed._group import ALONE
from scrimp.memory._arena import Arena
from scrimp.runs._protocols import MemoryReport, Update
from scrimp.search._beam_search import beam_search
from scrimp.settings._saved import read_run

END, START, LANGUAGE, SIZE = 0, 1, 2, 128


class AsciiTokenizer:
    end, blank, unknown = END, START, START

    def __init__(self, prefix=()):
        self._prefix = prefix

    def __len__(self):
        return SIZE

    def side(self, language, *, target):
        return AsciiTokenizer(() if target else (LANGUAGE,))

    def encode_all(self, lines, limit):
        return [list(line.encode("ascii", "replace"))[:limit] for line in lines]

    def encode_parts(self, line, limit):
        return (list(line[n : n + limit].encode("ascii")) for n in range(0, len(line), limit))

    def add_special_tokens(self, ids):
        return [*self._prefix, *ids, END]

    def decode(self, ids):
        return bytes(ids).decode("ascii")

    def lacks(self, ids):
        return False

    def banned_ids(self):
        return [START, LANGUAGE]

    def files(self):
        return {"alphabet.txt": b"ascii"}


class Decoder:
    def __init__(self, logits, source):
        self._rows = iter(logits[source[1:].tolist()])

    def log_probabilities(self, tokens):
        return next(self._rows).log_softmax(0).repeat(tokens.numel(), 1)

    def reorder(self, parents):
        pass


class ToyBackend:
    tokenizer, ranks = AsciiTokenizer(), ALONE

    def __init__(self, run, device):
        self.device, self.limits = device, run.limits
        self.logits, self.momentum = torch.zeros(2, SIZE, SIZE)

    def loss(self, batch, direction):
        return float(self._summed_loss(self.logits, batch))

    def search(self, sources, direction, limits, settings, banned):
        arena = Arena(torch.empty(0, dtype=torch.uint8))
        return [
            beam_search(
                Decoder(self.logits, source),
                arena,
                [len(source) - 1],
                settings,
                [START],
                END,
                banned,
            )[0]
            for source in sources
        ]

    def update(self, tasks, step, lr):
        with torch.enable_grad():
            logits = self.logits.clone().requires_grad_()
            losses = [self._summed_loss(logits, t.batch) / t.batch.target_tokens for t in tasks]
            (grad,) = torch.autograd.grad(losses, logits)
        self.logits -= lr * self.momentum.mul_(0.9).add_(grad)
        return Update([loss.item() for loss in losses], grad.norm().item())

    def weights(self):
        return [Saved({"logits": (SIZE, SIZE)}, self.logits)]

    def state(self):
        return [*self.weights(), Saved({"momentum": (SIZE, SIZE)}, self.momentum)]

    def after_load(self, optimizer_steps):
        pass

    def ema_weights(self):
        return nullcontext()

    def make_room(self, settings, text_bytes):
        pass

    def memory(self):
        parts = {"weights": [self.logits.nbytes] * 2}
        return MemoryReport(2**32, 2**31, parts, SIZE**2, "fp32", offloads=False)

    @staticmethod
    def _summed_loss(logits, batch):
        assert all(source[0] == LANGUAGE for source in batch.sources)
        sources = np.concatenate([source[1:] for source in batch.sources]).tolist()
        targets = torch.tensor(np.concatenate(batch.targets).tolist())
        return F.cross_entropy(logits[sources], targets, reduction="sum")


class ToyPlanner:
    tokenizer = ToyBackend.tokenizer

    def __init__(self, run, inputs, device, ranks, earlier_runtime=None, *, for_later=False):
        self._run, self._device = run, device

    def summary(self):
        return {"fits": True, "parameters": SIZE**2}

    def require_fit(self):
        return 0

    def build(self, lexicons, *, resuming):
        return ToyBackend(self._run, self._device)


class ToyInference(ToyBackend):
    def __init__(self, run, folder, device, memory, settings, text_bytes, precision):
        super().__init__(run, device)
        self.directions = run.objectives.directions
        self.length_ratio, self.takes_paragraphs = TextStatistics.of(folder)
        load(folder.model, self.weights(), ALONE, "")

    def direction(self, source, target, names):
        return self.directions[0]

    def token_scores(self, sources, targets, direction):
        return [np.zeros(len(target), np.float32) for target in targets]


def _export(run, folder, request):
    request.out.write_text("-".join(run.objectives.directions[0]))
    return ""


class Toy:
    name = "toy"
    task = "translation"
    learns_vocabulary = False
    is_pretrained = False
    unused_settings = editable_files = frozenset()
    file_names = ("alphabet.txt",)

    def accepts(self, config):
        return config.tokens == "char"

    def read_run(self, folder):
        return read_run(folder)

    def for_inference(self, run, folder, wishes):
        return run

    def without_torch(self, run, folder, device):
        return None

    def describe(self, run):
        return "a table of bytes"

    def load(self):
        return Implementation(ToyPlanner, ToyInference, _export, lambda device: ["torch"])


TOY = Toy()
