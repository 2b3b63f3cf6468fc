"""Set-ups under which recovery is refused, each with the change that would enable it."""

import re

from torch.nn.parameter import is_lazy
from torch.optim import LBFGS

from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.integrations import deepspeed
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.parallelism import Parallelism


def common_problems(state: TrainingState, parallelism: Parallelism, *, rewinds_deepspeed: bool = False) -> list[str]:
    if parallelism.deepspeed and not rewinds_deepspeed:
        return [
            "Lightning's DeepSpeedStrategy: shard with FSDP2 instead (ModelParallelStrategy), or run DeepSpeed through "
            "Accelerate or transformers' Trainer"
        ]
    problems = deepspeed.problems(parallelism.deepspeed) if parallelism.deepspeed else []
    for optimizer in state.optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, LBFGS) or re.fullmatch(r"\w?SAM", name):
            problems.append(several_passes(optimizer))
        elif name == "ZeroRedundancyOptimizer":
            problems.append(f"{name}, which hides its state: shard with FSDP2, or use the optimizer inside it")
        elif name in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer") or _updates_in_backward(optimizer):
            problems.append(f"{name}, which updates during the backward pass: use one that updates in `step`")
    if hook := parallelism.stateful_comm_hook():
        problems.append(f"the DDP hook {hook}, whose state cannot be rewound: use a hook without state, or none")
    if any(map(is_lazy, state.model.parameters())):
        problems.append("lazy modules, which have no weights to snapshot yet: run one forward pass before training")
    return problems


def _updates_in_backward(optimizer: object) -> bool:
    weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
    return any(hasattr(weight, "_in_backward_optimizers") for weight in weights)


def several_passes(optimizer: object) -> str:
    return (
        f"{type(optimizer).__name__}, which runs several forward passes for one update: use an optimizer "
        "that needs one, such as AdamW"
    )


def refusal(problems: list[str]) -> UnsupportedSetup:
    return UnsupportedSetup(
        f"DualRecovery cannot recover exactly under {'; nor under '.join(problems)}. FaultDetector alone works here, "
        "and with stop_on_alarm=True it stops with a checkpoint to resume from."
    )


def names_callback(observer: object, callback: object) -> bool:
    """An observer is given as the callback itself, its class, or its class's name."""
    if isinstance(observer, str):
        return any(observer in (kind.__name__, f"{kind.__module__}.{kind.__name__}") for kind in type(callback).mro())
    return observer is callback or (isinstance(observer, type) and isinstance(callback, observer))
