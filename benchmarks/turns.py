"""Training runs that live in one process and take turns, a block of steps each, so that they meet the same noise."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler


class Run:
    """A framework's own training loop, in a thread that sleeps between optimizer steps until it is asked for more.

    Attributes:
        model: What is trained.
        steps: Optimizer steps taken.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.model, self.device, self.steps = model, device, 0
        self._orders: SimpleQueue[tuple[int, AbstractContextManager]] = SimpleQueue()
        self._reports: SimpleQueue[BaseException | None] = SimpleQueue()
        self._last_step, self._exits = 0, ExitStack()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def _train(self) -> None:
        """Trains until ``_stop``, and tells ``_reached`` the steps taken."""
        raise NotImplementedError

    def _stop(self) -> None:
        raise NotImplementedError

    def advance(self, steps: int, within: AbstractContextManager | None = None) -> None:
        """Takes whole steps. ``within`` is entered in the training thread, as profilers and dispatch modes need."""
        if self._thread.ident is None:
            self._thread.start()
        elif not self._thread.is_alive():
            raise RuntimeError("this run has ended")
        self._orders.put((steps, nullcontext() if within is None else within))
        if error := self._reports.get():
            self._thread.join()
            raise error
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread.is_alive():
            self._stop()
            self._orders.put((-1, nullcontext()))
            self._thread.join()
            if error := self._reports.get():
                raise error

    def _work(self) -> None:
        try:
            with self._exits:
                torch.manual_seed(0)
                self._take_order()
                self._train()
            if self._last_step > self.steps:
                raise RuntimeError(f"training ended after {self.steps} steps, of {self._last_step} asked for")
        except BaseException as error:
            self._reports.put(error)
        else:
            self._reports.put(None)

    def _take_order(self) -> None:
        # The other runs draw from the same generators meanwhile.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            if self.steps:
                self._reports.put(None)
            steps, within = self._orders.get()
        self._last_step = self.steps + steps
        self._exits.enter_context(within)

    def _reached(self, steps: int) -> None:
        self.steps = steps
        if steps == self._last_step:
            self._exits.close()
            self._take_order()


class LightningRun(Run):
    def __init__(self, trainer: Trainer, module: LightningModule, data: Any) -> None:
        super().__init__(module, trainer.strategy.root_device)
        self.trainer, self._data = trainer, data
        # A callback's hook would count as user code between steps, which costs extra checks.
        trainer.profiler = _AfterEachBatch(lambda: self._reached(trainer.global_step))

    def _train(self) -> None:
        self.trainer.fit(self.model, self._data)

    def _stop(self) -> None:
        self.trainer.should_stop = True


class _AfterEachBatch(PassThroughProfiler):
    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self._call = call

    def stop(self, action_name: str) -> None:
        if action_name == "run_training_batch":
            self._call()


class TransformersRun(Run):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model, trainer.args.device)
        self.trainer = trainer
        fetch = trainer.get_batch_samples

        def before_each_step(*args: Any, **kwargs: Any) -> Any:
            self._reached(trainer.state.global_step)
            return fetch(*args, **kwargs)

        trainer.get_batch_samples = before_each_step

    def _train(self) -> None:
        self.trainer.train()

    def _stop(self) -> None:
        self.trainer.control.should_training_stop = True


class PlainCopy:
    """Copies as many bytes a step as a model's weights, gradients and AdamW moments hold, which is the limit."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.bytes = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())
        self._source, self._target = torch.ones(2, self.bytes, dtype=torch.uint8, device=device)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self._target.copy_(self._source)
        if self._target.is_cuda:
            torch.cuda.synchronize(self._target.device)


@dataclass(frozen=True)
class Ratio:
    """Time over the bare run's. The median leaves out what is rare, such as snapshots; the mean has it."""

    median: float
    low: float
    high: float
    mean: float

    @classmethod
    def of(cls, seconds: list[float], bare: list[float]) -> Self:
        ratios = [mine / theirs for mine, theirs in zip(seconds, bare, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return cls(median, low, high, sum(seconds) / sum(bare))

    def __str__(self) -> str:
        return f"median ratio {self.median:.3f} (quartiles {self.low:.3f}–{self.high:.3f}); mean {self.mean:.3f}"


def take_turns(
    runs: Mapping[str, Run], block: int, blocks: int, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, dict[str, Ratio]]:
    """The seconds of a step of ``runs["bare"]``, and the others' ratios, with that of a bare step and a plain copy."""
    workers = {**runs, "plain copy": PlainCopy(runs["bare"].model, runs["bare"].device)}
    seconds: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(blocks):
        for name, worker in workers.items():
            started = clock()
            worker.advance(block)
            seconds[name].append(clock() - started)
    bare = seconds.pop("bare")
    seconds["plain copy"] = [copy + step for copy, step in zip(seconds["plain copy"], bare, strict=True)]
    return statistics.median(bare) / block, {name: Ratio.of(times, bare) for name, times in seconds.items()}


def same_weights(one: Run, other: Run) -> bool:
    pairs = zip(one.model.parameters(), other.model.parameters(), strict=True)
    return all(torch.equal(mine.view(torch.uint8), theirs.view(torch.uint8)) for mine, theirs in pairs)
