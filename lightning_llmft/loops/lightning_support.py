"""Lightning set-ups that are refused at the start, each with the change that would work."""

import re

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS

from lightning_llmft.core.errors import UnsupportedSetup


def require_one_device(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise UnsupportedSetup(
            f"lightning_llmft needs lightning.pytorch's Trainer, and this one is from {type(trainer).__module__}. "
            "Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`."
        )
    if not isinstance(trainer.strategy, SingleDeviceStrategy):
        raise UnsupportedSetup(
            f"lightning_llmft supports one process on one device, and this Trainer uses "
            f'{type(trainer.strategy).__name__}. Pass Trainer(devices=1, strategy="auto").'
        )


def require_recoverable(trainer: Trainer) -> None:
    module, problems = trainer.lightning_module, []
    if not module.automatic_optimization:
        problems.append(
            "manual optimization, where the update cannot be told from the forward pass: use automatic optimization"
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        problems.append(
            "`training_step(dataloader_iter)`, whose batches cannot be recorded: use `training_step(batch, batch_idx)`"
        )
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, LBFGS) or re.fullmatch(r"\w?SAM", type(optimizer).__name__):
            problems.append(several_passes(optimizer))
    if any(map(is_lazy, module.parameters())):
        problems.append("lazy modules, which have no weights to snapshot yet: run one forward pass before `fit`")
    if problems:
        raise refusal(problems)


def several_passes(optimizer: object) -> str:
    return (
        f"{type(optimizer).__name__}, which runs several forward passes for one update: use an optimizer "
        "that needs one, such as AdamW"
    )


def refusal(problems: list[str]) -> UnsupportedSetup:
    return UnsupportedSetup(
        f"DualRecovery cannot recover exactly under {'; nor under '.join(problems)}. FaultDetector alone works here."
    )
