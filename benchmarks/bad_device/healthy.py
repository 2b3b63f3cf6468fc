"""Rows on healthy devices: blamed under noise, changed by the checks, and what the checks cost."""

import json
import math
import os
import socket
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

from benchmarks.bad_device.ledger import digest
from benchmarks.bad_device.results import Line, Results, Sizes
from benchmarks.bad_device.training import FAMILIES, Recipe, Training, protection, quieten, seconds_in_turns
from lightning_llmft import FaultDetector
from lightning_llmft.detection.model import INPUTS, shipped_model

# A longer run is made of such parts, each with its own noise, so that it can be interrupted.
_LONGEST_PART = 2500


def under_noise(recipe: Recipe) -> Iterator[Recipe]:
    yield replace(recipe, precision="bf16-mixed", noise="all passes")
    yield replace(recipe, precision="bf16-mixed", noise="one pass of ten")
    if FAMILIES[recipe.family].get("experts_implementation") == "eager":  # the others have no scatter
        yield replace(recipe, precision="bf16-true", noise="router", layers=max(recipe.layers, 2))


def false_blames(recipe: Recipe, steps: int, options: dict[str, Any]) -> tuple[int, int, str | None]:
    """Steps run, incidents that blame the device, and the first of those or the stop."""
    with Training(recipe, protection(**options)) as training:
        training.run(steps).verify()
    return training.steps, len(training.blames), next((one.message for one in training.blames), training.stop)


def _on_rank(rank: int, port: int, path: Path, recipe: Recipe, *settings: Any) -> None:
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": recipe.ranks, "LOCAL_WORLD_SIZE": recipe.ranks}
    job |= {"GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "benchmark"}
    os.environ.update({name: str(value) for name, value in job.items()})
    quieten()
    result = false_blames(recipe, *settings)
    if rank == 0:
        path.write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


def _false_blames_on_ranks(recipe: Recipe, *settings: Any) -> Any:
    with socket.socket() as probe, tempfile.TemporaryDirectory() as folder:
        probe.bind(("127.0.0.1", 0))
        port, path = probe.getsockname()[1], Path(folder) / "result.json"
        probe.close()
        # The ranks are forked from a process that has done the slow imports once.
        torch.multiprocessing.set_forkserver_preload([__name__, "transformers.models.mixtral.modeling_mixtral"])
        arguments = port, path, recipe, *settings
        torch.multiprocessing.start_processes(_on_rank, arguments, recipe.ranks, start_method="forkserver")
        return json.loads(path.read_text())


def _blame_line(label: str, parts: list[Any]) -> Line:
    steps, blames, messages = zip(*parts, strict=True)
    first = next(filter(None, messages), None)
    return Line(label, f"{sum(blames)} blamed in {sum(steps):,} steps" + f"; {first}" * bool(first), "0", not first)


def noise(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """A healthy device under each kind of noise, with frequent checks and audits."""
    for noisy in under_noise(recipe):
        part = results.of(false_blames, noisy, sizes.scaled(50), {"budget": 2, "audit_every": 2})
        yield _blame_line(f"Healthy, noise: {noisy.noise}, budget=2, audit_every=2", [part])


def healthy(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Defaults on --ranks healthy devices, for --steps that the kinds of noise share."""
    recipes = list(under_noise(replace(recipe, ranks=sizes.ranks)))
    measure, steps = _false_blames_on_ranks if sizes.ranks > 1 else false_blames, -(-sizes.steps // len(recipes))
    for noisy in recipes:
        lengths = [min(_LONGEST_PART, steps - done) for done in range(0, steps, _LONGEST_PART)]
        parts = [results.of(measure, replace(noisy, seed=seed), length, {}) for seed, length in enumerate(lengths)]
        yield _blame_line(f"Healthy, noise: {noisy.noise}, defaults, ranks: {sizes.ranks}", parts)


def _final_bits(recipe: Recipe, steps: int, budget: float | None) -> int:
    with Training(recipe, [] if budget is None else protection(budget)) as training:
        return digest(training.run(steps).state())


def harmless(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """Without noise, a healthy run keeps its bits at every budget."""
    for precision in ("32-true", "bf16-mixed"):
        run = replace(recipe, precision=precision, checkpointing=precision != "32-true"), sizes.scaled(20)
        bare, *others = (results.of(_final_bits, *run, budget) for budget in (None, 0, 0.01, 1, math.inf))
        same = others.count(bare)
        yield Line(f"Budgets 0, 0.01, 1 and inf, {precision}", f"{same} of 4 keep the bare bits", "4", same == 4)


def _seconds(recipe: Recipe, steps: int) -> list[list[float]]:
    with Training(recipe, protection(math.inf)) as warming:  # what a process does once is no cost of a step
        warming.run(3)
    shipped_model().contributions(dict.fromkeys(INPUTS, 0.0))  # the first alarm imports LightGBM
    with ExitStack() as exits:
        return seconds_in_turns([exits.enter_context(Training(recipe, protection(b))) for b in (0, None)], steps)


def cost(recipe: Recipe, sizes: Sizes, results: Results) -> Iterator[Line]:
    """The default budget's cost over 1,000 steps, in turns with a run at budget=0."""
    steps, budget = max(sizes.scaled(1000), 20), FaultDetector().budget
    unchecked, sampled = results.of(_seconds, recipe, steps)
    gaps = [one - other for one, other in zip(sampled, unchecked, strict=True)]
    # Two standard errors of the timing noise. The few blocks with a check in them are the cost, and no noise.
    middle = statistics.median(gaps)
    deviation = 1.4826 * statistics.median(abs(gap - middle) for gap in gaps)
    added, error = sum(gaps) / sum(unchecked), 2 * deviation * math.sqrt(len(gaps)) / sum(unchecked)
    label = f"Default budget over budget=0, {steps:,} steps"
    is_met = False if added > budget + error else None if error > budget else True
    yield Line(label, f"{added:+.2%} ± {error:.2%} of processor time", f"{budget:.0%}", is_met)
