"""An error that the recipe caught within a pass. When that pass runs again, it must end at the same point."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, NoReturn, Self

from torch import Tensor

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.pytorch.writes import versions_of

Marks = tuple[list[Tensor], list[int]]


def gradient_marks(index: TensorIndex) -> Marks:
    """The weights that have a gradient, and its version."""
    _, weights, gradients = index.gradients()
    return weights, versions_of(gradients)


class Caught(NamedTuple):
    """``reached`` are the weights that a backward pass had given their gradient. The recipe keeps those."""

    part: str
    error: Exception
    reached: list[Tensor]

    @classmethod
    def after(cls, part: str, error: Exception, before: Marks | None, index: TensorIndex) -> Self:
        if before is None:
            return cls(part, error, [])
        old = {id(weight): version for weight, version in zip(*before, strict=True)}
        now = zip(*gradient_marks(index), strict=True)
        return cls(part, error, [weight for weight, version in now if old.get(id(weight)) != version])

    def raise_again(self, run: Callable[[], object]) -> NoReturn:
        waiting = set(map(id, self.reached))

        def arrive(weight: Tensor) -> None:
            waiting.discard(id(weight))
            if not waiting:
                raise self.error.with_traceback(None)

        if waiting:
            with ExitStack() as hooks:
                for weight in self.reached:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(arrive))
                run()
        raise self.error.with_traceback(None)
