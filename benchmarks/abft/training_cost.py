"""python -m benchmarks.abft.training_cost

What the checks of MatmulChecker add to a training step on a CPU. Bare and checked steps of one model take turns, and
the time inside the checks is taken too, which is steadier. Run it on an idle machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from benchmarks.abft.workloads import hardware
from lightning_llmft.abft import product
from lightning_llmft.abft.layer import CheckedLayer
from lightning_llmft.abft.protection import Protection
from lightning_llmft.abft.training import TrainingChecks
from lightning_llmft.finetune.pretrained import DEFAULT_MODEL, load_model


def step_seconds(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, is_checked: bool) -> list[float]:
    """In all, and inside the checks."""
    inside = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started, result = time.perf_counter(), function(*args)
            inside[0] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as stack:
        if is_checked:
            (protection := stack.enter_context(Protection(model, "global", False, None)))._has_census = True
            (checks := TrainingChecks(protection)).attach()
            backward_check = product.backward_check
            stack.enter_context(mock.patch.object(CheckedLayer, "_train", timed(CheckedLayer._train)))
            stack.enter_context(
                mock.patch.object(product, "backward_check", lambda *call: timed(backward_check(*call)))
            )
        started = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        assert not (is_checked and checks.take().result())
        optimizer.step()
        optimizer.zero_grad()
        return [time.perf_counter() - started, inside[0]]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args(argv)
    model = load_model(options.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (options.batch_size, options.max_length))
    step_seconds(model, optimizer, tokens, is_checked=True)
    rounds = [
        {checked: step_seconds(model, optimizer, tokens, checked) for checked in (turn % 2 == 0, turn % 2 == 1)}
        for turn in range(options.rounds)
    ]
    bare = statistics.median(one[False][0] for one in rounds)
    print(f"{options.model}, {tokens.numel():,} tokens, fp32; {hardware(tokens.device)}. A bare step: {bare:.3g} s")
    for label, shares in (
        ("added to the step", [one[True][0] / one[False][0] - 1 for one in rounds]),
        ("inside the checks", [one[True][1] / one[False][0] for one in rounds]),
    ):
        low, median, high = statistics.quantiles(shares, method="inclusive")
        print(f"{label}: {median:+.1%} (quartiles {low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    main()
