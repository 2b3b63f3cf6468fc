"""Each kind of linear layer's intensity, scheme and overhead, for the shapes that a model really gives it."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_llmft.abft.findings import Unread
from lightning_llmft.abft.linear import CheckedLinear
from lightning_llmft.abft.protection import Protection
from lightning_llmft.abft.roofline import intensity, wait_for

_SECONDS_A_KIND = 0.4


@dataclass(frozen=True, kw_only=True)
class LayerProfile:
    """Of all the layers that differ only in their block's number.

    Attributes:
        seconds: Of one bare product.
        overheads: What each scheme that is possible here adds, as a share of that.
    """

    name: str
    layers: int
    rows: int
    count: int
    depth: int
    intensity: float
    scheme: str
    seconds: float
    overheads: dict[str, float]
    flops: float  # operations a second in the bare product


@torch.no_grad()
def survey(
    model: nn.Module, phases: dict[str, Callable[[], object]], *, tune: bool
) -> tuple[dict[str, list[LayerProfile]], dict[str, float]]:
    """``phases`` run the model, in order. Also returns what the first left unchecked."""
    inputs: dict[nn.Module, Tensor] = {}
    profiles = {}
    with Protection(model, "auto", tune, None) as protection, ExitStack() as hooks:
        linear = [layer for layer in protection._layers if isinstance(layer, CheckedLinear)]
        for layer in linear:
            hooks.enter_context(layer.module.register_forward_pre_hook(lambda on, args: inputs.update({on: args[0]})))
        for phase, run in phases.items():
            inputs.clear()
            run()
            kinds = defaultdict(list)
            for layer in linear:
                if layer.module in inputs:
                    kinds[re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.name), layer.module.weight.shape].append(layer)
            profiles[phase] = [_profile(name, layers, inputs[layers[0].module]) for (name, _), layers in kinds.items()]
        return profiles, protection.unchecked


def _profile(name: str, layers: list[CheckedLinear], x: Tensor) -> LayerProfile:
    first = layers[0]
    product, rows = first.product(x.dtype, first.module.weight, first.module.bias), x.numel() // x.shape[-1]
    chosen = first.schemes.get(rows, "global")
    schemes = ["none", "global", *(["fused"] if product.can_fuse(rows) else [])]
    times: dict[str, list[float]] = {scheme: [] for scheme in schemes}
    deadline = time.perf_counter() + _SECONDS_A_KIND
    # Through every layer of the kind, since one weight alone would stay in the cache.
    while (turn := len(times["none"])) < 3 or time.perf_counter() < deadline:
        for scheme in schemes[turn % len(schemes) :] + schemes[: turn % len(schemes)]:
            times[scheme].append(_seconds(layers, scheme, x, rows))
    ratios = {scheme: statistics.median(map(float.__truediv__, times[scheme], times["none"])) for scheme in schemes[1:]}
    return LayerProfile(
        name=name if len(layers) > 1 else first.name,
        layers=len(layers),
        rows=rows,
        count=product.count,
        depth=product.depth,
        intensity=intensity(rows, product.count, product.depth, x.dtype),
        scheme=chosen,
        seconds=(seconds := statistics.median(times["none"])),
        flops=2 * rows * product.count * product.depth / seconds,
        overheads={scheme: ratio - 1 for scheme, ratio in ratios.items()},
    )


def _seconds(layers: list[CheckedLinear], scheme: str, x: Tensor, rows: int) -> float:
    for layer in layers:
        layer.schemes[rows] = scheme
    state = layers[0]._shared.state
    state.unread = None if x.is_cpu else Unread()  # as within a model, where no layer waits
    wait_for(x.device)
    started = time.perf_counter()
    for layer in layers:
        (layer.__wrapped__ if scheme == "none" else layer)(x)
    wait_for(x.device)
    seconds, state.unread = time.perf_counter() - started, None
    return seconds / len(layers)
