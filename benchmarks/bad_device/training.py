"""A tiny transformers model in a Fabric loop, which a benchmark steps by hand."""

import gc
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Fabric
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.bad_device.noise import NOISES, tie_routers
from lightning_llmft import DualRecovery, FaultDetector, Guard, Incident, UnrecoverableFault
from lightning_llmft.pytorch.operators import intercept

_MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    # A loop over the experts that got a token, so the operators may differ from pass to pass.
    "mixtral": _MIXTRAL | {"experts_implementation": "eager"},
    "mixtral-grouped": _MIXTRAL | {"experts_implementation": "grouped_mm"},
}
VOCABULARY, ROWS, LENGTH = 64, 2, 32


@dataclass(frozen=True, kw_only=True)
class Recipe:
    family: str
    layers: int = 1
    width: int = 32
    precision: str = "32-true"
    checkpointing: bool = False
    noise: str | None = None
    ranks: int = 1
    seed: int = 0

    def model(self) -> nn.Module:
        config = AutoConfig.for_model(
            **FAMILIES[self.family],
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=2 * self.width,
            num_attention_heads=2,
            num_key_value_heads=2,
            vocab_size=VOCABULARY,
            use_cache=False,
        )
        torch.manual_seed(self.seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
        if self.checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        if self.noise == "router":
            tie_routers(model)
        return model


def sequences(count: int, seed: int) -> Tensor:
    """Counting in random strides, which can be learnt but not to a loss of 0."""
    generator = torch.Generator().manual_seed(seed)
    strides = torch.randint(1, 4, (count, LENGTH), generator=generator)
    return (torch.randint(VOCABULARY, (count, 1), generator=generator) + strides.cumsum(1)) % VOCABULARY


def quieten() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    warnings.filterwarnings("ignore", ".*never struck")


def protection(budget: float | None = None, **options: Any) -> list[Any]:
    """With the shipped defaults for whatever is not given."""
    return [FaultDetector(verbose=False, **{} if budget is None else {"budget": budget}), DualRecovery(**options)]


class Training:
    """One run of a recipe, bare or under ``callbacks``.

    Attributes:
        stop: The message with which the callbacks stopped the run.
        crashes: Steps that raised an error, and were then run again by this loop. They never count as repaired.
    """

    def __init__(self, recipe: Recipe, callbacks: Sequence[Any] = ()) -> None:
        self._exits = ExitStack()
        self._folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory()))
        strategy = "ddp" if recipe.ranks > 1 else "auto"
        self._fabric = Fabric(accelerator="cpu", devices=recipe.ranks, strategy=strategy, precision=recipe.precision)
        self._fabric.launch()
        self.rank = self._fabric.global_rank
        self.network = self._fabric.strategy.precision.convert_module(recipe.model())
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-3)
        self._model, self._optimizer = self._fabric.setup(self.network, self.optimizer)
        self._recovery = next((one for one in callbacks if isinstance(one, DualRecovery)), None)
        self.guard = None
        if callbacks:
            self.guard = Guard(self._fabric, self._model, self._optimizer, callbacks, dirpath=self._folder)
        if recipe.noise:
            self._exits.callback(
                intercept(NOISES[recipe.noise](recipe.seed * recipe.ranks + self.rank), as_hardware=True)
            )
        self.steps = 0
        self.stop: str | None = None
        self.crashes: set[int] = set()

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, *error: Any) -> None:
        with self._exits, self._noting_a_stop():
            if self.guard:
                self.guard.__exit__(*error)

    @contextmanager
    def _noting_a_stop(self) -> Iterator[None]:
        try:
            yield
        except UnrecoverableFault as stop:
            self.stop = str(stop)

    def loss(self, tokens: Tensor) -> Tensor:
        return self._model(input_ids=tokens, labels=tokens).loss

    def step(self) -> None:
        tokens = sequences(ROWS, 1 + self.steps * self._fabric.world_size + self.rank)
        self.steps += 1
        with self._noting_a_stop():
            try:
                self._backward(tokens)
            except CheckpointError:  # without recovery, when a fault sends a token to another expert
                self.crashes.add(self.steps - 1)
                self._optimizer.zero_grad()
                self._backward(tokens)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _backward(self, tokens: Tensor) -> None:
        model = self._model
        if self.guard:
            self.guard.backward(lambda batch: model(input_ids=batch, labels=batch).loss, tokens)
        else:
            self._fabric.backward(self.loss(tokens))

    def run(self, steps: int) -> "Training":
        for _ in range(steps):
            if not self.stop:
                self.step()
        return self

    def verify(self) -> None:
        with self._noting_a_stop():
            if self.guard and not self.stop:
                self.guard.verify()

    def state(self) -> list[Tensor]:
        moments = [one for weight in self.weights for _, one in sorted(self.optimizer.state.get(weight, {}).items())]
        return [one.detach() for one in (*self.weights, *moments)]

    @property
    def blames(self) -> list[Incident]:
        """The incidents that put a fault down to the hardware."""
        return [one for one in self._recovery.incidents if one.verdict != "reproducible"] if self._recovery else []

    def records(self, log: str) -> list[dict[str, Any]]:
        path = self._folder / f"llmft-{log}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def log_size(self) -> int:
        path = self._folder / "llmft-events.jsonl"
        return path.stat().st_size if path.exists() else 0

    def stated_bound(self) -> int | None:
        """The latest that the run has given."""
        return [event["bound"] for event in self.records("events") if event["event"] in ("start", "sampling")][-1]

    @torch.no_grad()
    def perplexity(self) -> float:
        return float(self.loss(sequences(64, seed=0)).double().exp())


def seconds_in_turns(runs: Sequence[Any], steps: int, block: int = 5) -> list[list[float]]:
    """Processor time of each run's blocks. They take turns, so that all meet the same load."""
    seconds: list[list[float]] = [[] for _ in runs]
    # A full collection walks all that was imported, takes as long as 40 steps, and falls on whichever run is on.
    gc.collect()
    gc.freeze()
    for number in range(-(-steps // block)):
        for turn in range(len(runs)):
            place, began = (number + turn) % len(runs), time.process_time()
            runs[place].run(block)
            seconds[place].append(time.process_time() - began)
    gc.unfreeze()
    return seconds
