"""The tensors and settings of PyTorch's Adam and AdamW, gathered for their bounds with no Python call for a weight."""

import sys
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, not_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.measure.pending import Pending, ready
from lightning_llmft.measure.update import bounds
from lightning_llmft.measure.update.bounds import ABSENT
from lightning_llmft.measure.update.bounds_native import FIRST_MOMENT, GRADIENT, LARGEST, SECOND_MOMENT, STEP, WEIGHT
from lightning_llmft.measure.update.bounds_reference import TINY, Settings
from lightning_llmft.measure.update.optimizers import held_twice, is_local
from lightning_llmft.pytorch.shards import are_plain, local

_KEYS = {FIRST_MOMENT: "exp_avg", SECOND_MOMENT: "exp_avg_sq", LARGEST: "max_exp_avg_sq", STEP: "step"}
_gradient = attrgetter("grad")


def can_bound(weight: Tensor, group: dict[str, Any]) -> bool:
    """In bfloat16, an update that is not fused rounds after each operator, which leaves no useful bounds."""
    is_precise = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and bool(group.get("fused")))
    return is_precise and (weight.is_cpu or weight.is_cuda) and is_local(weight, "Adam")


class AdamTensors:
    """Of an optimizer's groups with or without ``amsgrad``, for as long as ``index`` holds.

    Attributes:
        roles: For each role but the gradient's, its tensor in each update.
        places: The place of each update's group among ``groups``.
        left_out: Weights whose updates have no bounds.
    """

    def __init__(self, optimizer: Optimizer, index: TensorIndex, *, amsgrad: bool) -> None:
        self.optimizer, self.index, self._amsgrad = optimizer, index, amsgrad
        self.groups, self._layout = self._find_groups()
        self.left_out: list[Tensor] = []
        twice, weights, places = held_twice(index), [], []
        for place, group in enumerate(self.groups):
            for weight in group["params"]:
                if id(weight) not in twice and can_bound(weight, group):
                    weights.append(weight)
                    places.append(place)
                elif weight.requires_grad:
                    self.left_out.append(weight)
        self.roles, self.places = self._with_state(weights), np.array(places, np.int64)
        self.lacks_state = any(step is ABSENT for step in self.roles[STEP])
        self.is_plain = are_plain(chain(*self.roles.values()))
        self.is_on_host = all(weight.is_cpu for weight in weights)

    def _find_groups(self) -> tuple[list[dict[str, Any]], list[tuple[int, list[int]]]]:
        groups = [group for group in self.optimizer.param_groups if bool(group["amsgrad"]) == self._amsgrad]
        return groups, [(id(group), list(map(id, group["params"]))) for group in groups]

    def _with_state(self, weights: list[Tensor]) -> dict[int, list[Tensor]]:
        # Not by subscript, which would create the entry.
        entries = [self.optimizer.state.get(weight, {}) for weight in weights]
        keys = {role: key for role, key in _KEYS.items() if self._amsgrad or role != LARGEST}
        return {WEIGHT: weights} | {role: [_tensor(entry.get(key)) for entry in entries] for role, key in keys.items()}

    def refreshed(self, roles: dict[int, list[Tensor]]) -> dict[int, list[Tensor]] | None:
        """With the state that has been created since. None if other tensors have taken the places of these."""
        now = self._with_state(roles[WEIGHT])
        pairs = zip(chain(*roles.values()), chain(*now.values()), strict=True)
        is_same = self._find_groups()[1] == self._layout and all(old is new or old is ABSENT for old, new in pairs)
        return now if is_same else None


class AdamPrediction:
    """Made just before the update, for the weights that have a gradient.

    Attributes:
        left_out: Those whose tensors do not fit together, so that they have no bounds.
        creates_state: Whether it is the first update of some weight.
    """

    def __init__(self, tensors: AdamTensors, *, is_compiled: bool) -> None:
        self._tensors, self._roles, self._places = tensors, tensors.roles, tensors.places
        self.left_out: list[Tensor] = []
        self._bounds: bounds.Bounds | None = None
        gradients = list(map(_gradient, self._roles[WEIGHT]))
        gradients = self._keep(list(map(is_not, gradients, repeat(None))), gradients)
        self._is_plain = tensors.is_plain and are_plain(gradients)
        if not self._is_plain:
            fit = [is_local(weight, "Adam") for weight in self._roles[WEIGHT]]
            self.left_out += compress(self._roles[WEIGHT], map(not_, fit))
            gradients = self._keep(fit, gradients)
        self.creates_state = tensors.lacks_state and any(map(is_, self._roles[STEP], repeat(ABSENT)))
        if self.creates_state:  # unless user code has just done that
            self._roles = tensors.refreshed(self._roles) or self._roles
        if gradients:
            settings = [_settings(tensors, group, is_compiled) for group in tensors.groups]
            self._bounds = bounds.predict(self._local(self._roles | {GRADIENT: gradients}), self._places, settings)
            self.left_out += [self._roles[WEIGHT][number] for number in self._bounds.unfit]

    def _keep(self, chosen: list[bool], gradients: list[Tensor]) -> list[Tensor]:
        if all(chosen):
            return gradients
        self._roles = {role: list(compress(members, chosen)) for role, members in self._roles.items()}
        self._places = self._places[chosen]
        return list(compress(gradients, chosen))

    def _local(self, roles: dict[int, list[Tensor]]) -> dict[int, list[Tensor]]:
        return roles if self._is_plain else {role: list(map(local, members)) for role, members in roles.items()}

    def written(self) -> list[Tensor]:
        """Just after the update."""
        if self.creates_state:
            self._roles = self._tensors.refreshed(self._roles) or self._roles
        return list(chain(*_parts(self._roles).values()))

    def compare(self, index: TensorIndex, *, may_have_moved: bool = True) -> Pending[list[Tensor]] | None:
        """The tensors that are out of their bounds. None if others have taken their places."""
        if self._bounds is None:
            return ready([])
        if index is not self._tensors.index and self._tensors.refreshed(self._roles) is None:
            return None
        parts = _parts(self._roles)
        if (
            found := self._bounds.compare(self._local(parts), may_have_moved=may_have_moved or not self._is_plain)
        ) is None:
            return None
        return found.then(lambda wrong: [parts[part][number] for number, part in zip(*wrong.nonzero(), strict=True)])


def _tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else ABSENT


def _parts(roles: dict[int, list[Tensor]]) -> dict[int, list[Tensor]]:
    return {role: members for role, members in roles.items() if role != STEP}


def _settings(tensors: AdamTensors, group: dict[str, Any], is_compiled: bool) -> Settings:
    (beta1, beta2), decay, is_decoupled = group["betas"], float(group["weight_decay"]), group["decoupled_weight_decay"]
    scale, overflow = getattr(tensors.optimizer, "grad_scale", None), getattr(tensors.optimizer, "found_inf", None)
    is_single = group["capturable"] or (group["fused"] and not tensors.is_on_host) or is_compiled
    return Settings(
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        eps=float(group["eps"]),
        decay=decay if is_decoupled else 0.0,
        penalty=0.0 if is_decoupled else decay,
        sign=-1.0 if group["maximize"] else 1.0,
        scale=1.0 if scale is None else scale,
        overflow=0.0 if overflow is None else overflow,
        single=float(is_single or isinstance(beta1, Tensor) or isinstance(beta2, Tensor)),
        flushed=2 * TINY if tensors.is_on_host and _flushes_subnormals() else 0.0,
    )


def _flushes_subnormals() -> bool:
    """As after ``torch.set_flush_denormal``, which holds for Python's own floats too."""
    return sys.float_info.min / 2 == 0
