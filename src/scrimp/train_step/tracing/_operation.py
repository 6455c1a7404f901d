"""One call of an ATen operator, as the rules of a trace see it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._operators import arguments_of, name_of
from scrimp.train_step.interception._callers import is_from_a_library
from scrimp.train_step.tracing._dependence import Dependence
from scrimp.train_step.tracing._facts import Facts, Findings
from scrimp.utils._pytree import tensors_in


class Operation:
    """An operator with its arguments by name.

    Attributes:
        name: The operator's name, without the mark of its in-place form.
        result: Its first result, once that has been made.
    """

    result: Tensor

    def __init__(
        self, func: Any, args: Any, kwargs: dict[str, Any], facts: Facts, findings: Findings
    ) -> None:
        self.func = func
        self.name = name_of(func)
        self.given = arguments_of(func, args, kwargs)
        self.facts = facts
        self.findings = findings
        keyword_inputs = [value for key, value in kwargs.items() if key != "out"]
        self.operands = tensors_in([args, keyword_inputs])
        self._dependences = {id(tensor): facts.dependence(tensor) for tensor in self.operands}

    def __getitem__(self, name: str) -> Any:
        return self.given[name]

    @property
    def is_the_users(self) -> bool:
        return not is_from_a_library()

    @property
    def dependent(self) -> list[Tensor]:
        """The operands that depend on any row."""
        return [tensor for tensor in self.operands if self.dependence(tensor) is not None]

    def dependence(self, operand: Any) -> Dependence:
        """Return an operand's dependence before the call. What is not a tensor has none."""
        return self._dependences.get(id(operand))

    def has_values(self, tensor: Tensor) -> bool:
        return self.facts.of(tensor).has_values

    def values(self, tensor: Tensor) -> NDArray[Any]:
        if tensor.is_floating_point():
            tensor = tensor.double()  # NumPy has no bf16
        return np.asarray(tensor.detach().cpu().numpy())

    def is_from_weights(self, tensor: Tensor) -> bool:
        return self.facts.of(tensor).is_from_weights

    def set_result(self, result: Tensor) -> None:
        self.result = result

    def call_with(self, **changes: Any) -> Any:
        """Call the operator again, with some other arguments."""
        return self.func(**self.given | changes)

    def note_use_of_values(self) -> None:
        """The structure followed from the batch's values here, so the next batch's may differ."""
        if self.is_the_users:
            self.findings.note_use_of_values()
