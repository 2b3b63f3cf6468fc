"""Python state that every framework has."""

from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.modules import plain_name
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.pytorch.registers import Register
from lightning_llmft.recovery.python_state.cells import EVERYTHING, Table
from lightning_llmft.recovery.python_state.saved import Scope, package_of, save

# Lightning under DDP, and MatmulChecker, swap `forward` as they go.
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "forward"}
_METRIC_INTERNALS = MODULE_INTERNALS | {"_defaults", "_persistent", "_reductions", "update", "compute"}
_OPTIMIZER_INTERNALS = frozenset(vars(torch.optim.SGD([torch.empty(0)]))) | {"step", "_opt_called"}


def attributes(owner: object, *names: str) -> Register:
    def write(values: list[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(owner, name, value)

    return Register(lambda: [getattr(owner, name) for name in names], write)


def whole(owner: object) -> Register:
    scope = Scope(EVERYTHING, lambda _: True)
    return Register(lambda: save(owner, scope, package_of(owner)), lambda saved: saved.restore())


def common_registers(parallelism: Parallelism, scaler: Any) -> list[Register]:
    registers = [attributes(owner, name) for owner, name in parallelism.switches()]
    if scaler is None or not scaler.is_enabled():
        return registers

    # Not state_dict(), which waits for the device. The tensors are None until the first backward pass.
    def copies(tensors: Any) -> list[Any]:
        return [None if tensor is None else tensor.clone() for tensor in tensors]

    plain = attributes(scaler, "_scale", "_growth_tracker")

    def write(tensors: Any) -> None:
        plain.write(copies(tensors))
        scaler._per_optimizer_states.clear()  # an update that raised has left it expecting the rest

    return [*registers, Register(lambda: copies(plain.read()), write)]


def common_followed_tables(state: TrainingState) -> list[Table]:
    # ZeRO 3 leaves the optimizer's own groups without weights, and the state lists another.
    groups = (*state.parameter_groups(), *(group for one in state.all_optimizers for group in one.param_groups))
    save_value = Table.of("", state.model).save
    return [
        *(
            Table("group", group, save_value, frozenset({"params"}))
            for group in {id(one): one for one in groups}.values()
        ),
        *(Table.of("metric", one, _METRIC_INTERNALS) for one in state.latest_index.metrics),
    ]


def common_searched_tables(
    state: TrainingState,
    parallelism: Parallelism,
    root_internals: frozenset[str] = MODULE_INTERNALS,
    internals: frozenset[str] = MODULE_INTERNALS,
) -> list[Table]:
    managed = parallelism.managed_attributes()

    def table(name: str, module: nn.Module) -> Table:
        ignored = internals if name else root_internals
        return Table.of(plain_name(name), module, ignored | managed[id(module)] if id(module) in managed else ignored)

    return [
        *(table(name, module) for name, module in state.named_modules() if not isinstance(module, Metric)),
        *(Table.of("optimizer", optimizer, _OPTIMIZER_INTERNALS) for optimizer in state.all_optimizers),
    ]
