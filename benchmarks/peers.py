"""The rules with which training frameworks spot a bad step. Each sees a step's loss and gradient norm."""

import copy
import statistics
import tempfile
from collections import deque
from collections.abc import Iterator

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection, TrainingSpikeException
from zclip import ZClip

from lightning_llmft.campaign.passes import Pass, Run


class Rule:
    def step(self, number: int, loss: float, norm: float) -> bool:
        """Whether the step raises an alarm. The rule also learns from it."""
        raise NotImplementedError


class LightningSpikes(Rule):
    """Lightning's own class, with its defaults."""

    _fabric = Fabric(accelerator="cpu", devices=1)
    _folder = tempfile.TemporaryDirectory()

    def __init__(self) -> None:
        self._detection = SpikeDetection(exclude_batches_path=self._folder.name)

    def step(self, number: int, loss: float, norm: float) -> bool:
        try:
            self._detection.on_train_batch_end(self._fabric, torch.tensor(loss), None, number)
        except TrainingSpikeException:
            return True
        return False


class ZClipSpikes(Rule):
    """The real ZClip, on a parameter whose gradient has the recorded norm. It alarms where it clips."""

    def __init__(self) -> None:
        self._zclip = ZClip(max_grad_norm=None)

    def step(self, number: int, loss: float, norm: float) -> bool:
        carrier = torch.nn.ParameterList([torch.zeros((), dtype=torch.float64)])
        carrier[0].grad = torch.tensor(norm, dtype=torch.float64)
        self._zclip.step(carrier)
        return carrier[0].grad.item() < norm


class OlmoSkips(Rule):
    def __init__(self) -> None:
        self._past: deque[tuple[float, float]] = deque(maxlen=128)

    def step(self, number: int, loss: float, norm: float) -> bool:
        alarm = len(self._past) >= 64 and any(
            now > statistics.fmean(past) + 6 * torch.tensor(past).std().item()
            for now, past in zip((loss, norm), zip(*self._past, strict=True), strict=True)
        )
        self._past.append((loss, norm))
        return alarm


class MegatronReruns(Rule):
    def __init__(self) -> None:
        self._largest = 0.0, 0.0

    def step(self, number: int, loss: float, norm: float) -> bool:
        if number < 100:
            self._largest = max(self._largest[0], loss), max(self._largest[1], norm)
            return False
        return loss >= 10 * self._largest[0] or norm >= 10 * self._largest[1]


class ByteRobustRises(Rule):
    """The rise is taken over the step before."""

    def __init__(self) -> None:
        self._before = float("inf"), float("inf")

    def step(self, number: int, loss: float, norm: float) -> bool:
        before, self._before = self._before, (loss, norm)
        return loss >= 5 * before[0] or norm >= 5 * before[1]


PEERS: dict[str, type[Rule]] = {
    "Lightning SpikeDetection": LightningSpikes,
    "OLMo-core": OlmoSkips,
    "Megatron-LM": MegatronReruns,
    "ByteRobust": ByteRobustRises,
    "ZClip": ZClipSpikes,
}


def decisions(run: Run, kind: type[Rule]) -> Iterator[tuple[Pass, bool]]:
    """Every rule also alarms on NaN and infinity, a scaler's overflows apart. A fault meets a copy."""
    rule = kind()
    for one in run.in_order():
        meets = rule if one.site is None else copy.deepcopy(rule)
        yield one, meets.step(one.step, one.loss, one.grad_norm) if one.finite else not one.overflow
