"""The tensors that make up a training run's state, by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_llmft.pytorch.modules import plain_name


@dataclass(slots=True)
class Slot:
    """A state tensor and the place that holds it. ``owner`` names the parameter that an optimizer keeps it for."""

    kind: Literal["parameter", "buffer", "optimizer"]
    tensor: Tensor
    container: Any
    key: Any
    owner: str | None = None

    def clear_buffer(self, declared: set[tuple[int, str]]) -> None:
        """Takes back a buffer that a forward pass created. ``declared`` dates from before that pass."""
        if (id(self.container), self.key) in declared:
            self.container[self.key] = None
        else:
            del self.container[self.key]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class TrainingState:
    """Lists parameters, buffers and optimizer tensors afresh on each call, since users add and remove them."""

    def __init__(self, model: nn.Module, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self.model = model
        self._optimizers = optimizers

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers()

    def slots(self) -> dict[str, Slot]:
        slots = self.model_slots()
        names = {id(slot.tensor): name for name, slot in slots.items()}
        for number, optimizer in enumerate(self.optimizers):
            suffix = f" of optimizer {number}" if number else ""
            for owner, entry in optimizer.state.items():
                parameter = names.get(id(owner), owner if isinstance(owner, str) else f"<{id(owner):x}>")
                for path, container, key, tensor in _tensors_within(entry, "", optimizer.state, owner):
                    slots[parameter + path + suffix] = Slot("optimizer", tensor, container, key, parameter)
        return slots

    def model_slots(self) -> dict[str, Slot]:
        """Parameters and buffers. A tied tensor appears once, under its first name."""
        slots: dict[str, Slot] = {}
        seen: set[int] = set()

        def add(name: str, kind: Any, container: Any, key: Any) -> None:
            tensor = container[key]
            if tensor is not None and id(tensor) not in seen and not tensor.is_meta and not is_lazy(tensor):
                seen.add(id(tensor))
                slots[name] = Slot(kind, tensor, container, key)

        for path, module in self.model.named_modules():
            if not (len(module._parameters) or len(module._buffers)):
                continue
            prefix = plain_name(f"{path}.") if path else ""
            for key in module._parameters.keys():  # noqa: SIM118  (TorchScript's table is not iterable)
                add(prefix + key, "parameter", module._parameters, key)
                for suffix, table, entry in _scales_of(module._parameters[key]):
                    add(f"{prefix}{key}.{suffix}", "buffer", table, entry)
            for key in module._buffers.keys():  # noqa: SIM118
                add(prefix + key, "buffer", module._buffers, key)
        for number, group in enumerate(self.parameter_groups()):
            for index in range(len(group["params"])):
                add(f"parameter {index} of group {number}", "parameter", group["params"], index)
        return slots

    def declared_buffers(self) -> set[tuple[int, str]]:
        """Every place for a buffer, including those that hold ``None``."""
        tables = (module._buffers for module in self.model.modules())
        return {(id(table), key) for table in tables for key in table.keys()}  # noqa: SIM118

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def trained(self) -> dict[str, Tensor]:
        """The parameters that an optimizer holds."""
        held = {id(parameter) for group in self.parameter_groups() for parameter in group["params"]}
        return {name: slot.tensor for name, slot in self.model_slots().items() if id(slot.tensor) in held}

    def gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self.trained().items() if weight.grad is not None}


def _scales_of(weight: object) -> Iterator[tuple[str, dict[str, Any], str]]:
    """bitsandbytes keeps the scales of a 4-bit weight beside it, and may quantise those in turn."""
    holder, path = None if type(weight) is nn.Parameter else getattr(weight, "quant_state", None), "quant_state"
    while holder is not None:
        yield from (
            (f"{path}.{key}", vars(holder), key) for key, one in vars(holder).items() if isinstance(one, Tensor)
        )
        holder, path = getattr(holder, "state2", None), f"{path}.state2"


def _tensors_within(value: Any, path: str, container: Any, key: Any) -> Iterator[tuple[str, Any, Any, Tensor]]:
    if isinstance(value, Tensor):
        yield path, container, key, value
    elif isinstance(value, dict | list | tuple):
        for inner_key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_within(inner, f"{path}[{inner_key}]", value, inner_key)
