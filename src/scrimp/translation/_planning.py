"""From settings to a plan, with what would lower its minimum."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from scrimp.errors import BudgetTooSmall
from scrimp.memory._devices import Device
from scrimp.memory._sizes import budget_bytes, format_size
from scrimp.plan._plan import Plan
from scrimp.plan._planner import Limits, plan_training
from scrimp.plan._state import State
from scrimp.ranks._group import Ranks
from scrimp.ranks._launch import launch
from scrimp.text._reading import line_bytes
from scrimp.translation._architectures import footprint_of
from scrimp.translation._config import TrainConfig, batch_size, flag, model_spec, sparse_tables
from scrimp.translation._inputs import Inputs
from scrimp.translation._machine import measure_machine, operand_dtype
from scrimp.translation._metrics import metric_bytes


@dataclass(frozen=True)
class Advice:
    flags: list[str]  # to append to the command
    minimum_bytes: int


class TrainingPlanner:
    """Plans for one run on this machine. Make it inside `working_on`."""

    def __init__(
        self,
        config: TrainConfig,
        inputs: Inputs,
        device: Device,
        ranks: Ranks,
        earlier_runtime: int | None = None,
    ) -> None:
        self.dtype = operand_dtype(config.precision, device, ranks)
        self._config, self._inputs, self._ranks = config, inputs, ranks.size
        self._machine = measure_machine(
            config, device, self.dtype, training=True, ranks=ranks, earlier_runtime=earlier_runtime
        )
        sharers = launch().local_size if device.is_host else 1
        self._budget = budget_bytes(config.memory, lambda: device.available_bytes() // sharers)
        self.plan = self._plan(config, inputs.vocab_size)

    @property
    def precision(self) -> str:
        return "fp32" if self.dtype == torch.float32 else "bf16"

    def advice(self) -> list[Advice]:
        """Single changes that lower the minimum, the largest saving first."""
        found = []
        for changes in self._ideas():
            config = replace(self._config, **changes)
            vocab_size = changes.get("vocab_size", self._inputs.vocab_size)
            minimum = self._plan(config, vocab_size).minimum_bytes
            if minimum < self.plan.minimum_bytes:
                found.append(Advice(_as_flags(changes), minimum))
        return sorted(found, key=lambda advice: advice.minimum_bytes)

    def summary(self) -> dict[str, Any]:
        """What `scrimp plan --json` prints."""
        plan = self.plan
        return {
            "fits": plan.fits,
            "budget_bytes": plan.budget_bytes,
            "minimum_bytes": plan.minimum_bytes,
            "predicted_peak_bytes": plan.predicted_peak_bytes,
            "parameters": plan.footprint.parameters,
            "precision": self.precision,
            "parts": plan.parts,
            "advice": [asdict(advice) for advice in self.advice()],
        }

    def require_fit(self) -> Plan:
        plan = self.plan
        if plan.fits:
            return plan
        minimum = format_size(plan.minimum_bytes)
        parts = sorted(plan.parts.items(), key=lambda part: -part[1])
        lines = [
            f"This run needs at least {minimum}, but the budget is "
            f"{format_size(plan.budget_bytes)}. Pass --memory {minimum} or more.",
            "It goes to: " + ", ".join(f"{n} {format_size(size)}" for n, size in parts if size),
        ]
        if advice := self.advice():
            lines.append("Each of these lowers the minimum, and changes what is learned:")
            lines += [f"  {format_size(a.minimum_bytes)} with {' '.join(a.flags)}" for a in advice]
        raise BudgetTooSmall("\n".join(lines), plan.minimum_bytes)

    def _plan(self, config: TrainConfig, vocab_size: int) -> Plan:
        inputs, machine = self._inputs, self._machine
        text = line_bytes(inputs.longest_line) + metric_bytes(inputs.longest_reference, chrf=False)
        text += batch_size(config).host_bytes(inputs.pairs)
        spec = model_spec(config, vocab_size)
        return plan_training(
            footprint_of(spec, self.dtype),
            machine,
            self._budget,
            Limits.for_max_len(config.max_len),
            batch_size(config),
            state=State(self._ranks, tuple(sparse_tables(config, spec).values())),
            text_bytes=text,
            earlier_peak=inputs.learning.peak_bytes(machine.runtime_bytes)
            if machine.is_host
            else 0,
        )

    def _ideas(self) -> Iterator[dict[str, Any]]:
        config, spec = self._config, model_spec(self._config, self._inputs.vocab_size)
        ties = "share_lang_emb", "share_encdec_emb", "share_decpro_emb", "share_output_emb"
        if not config.sparse_emb:
            yield dict.fromkeys(ties, True)
        yield {
            "n_enc_layers": max(1, spec.encoder_layers - 1),
            "n_dec_layers": max(1, spec.decoder_layers - 1),
        }
        assert config.ffn and config.heads  # the settings are resolved
        yield {"ffn": max(1, config.ffn // 2)}
        if spec.dim % (2 * config.heads) == 0:
            yield {"dim": spec.dim // 2}
        yield {"max_len": max(1, config.max_len // 2)}
        if not config.vocab and spec.vocab_size >= 1000:
            yield {"vocab_size": spec.vocab_size // 2}


def _as_flags(changes: dict[str, Any]) -> list[str]:
    words = []
    for name, value in changes.items():
        words += [flag(name)] if value is True else [flag(name), str(value)]
    return words
