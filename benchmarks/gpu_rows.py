"""The rows of `benchmarks.gpu_report`. To add one, write a generator of figures and put ``@row`` above it."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gauges import MemoryGauge
from benchmarks.setups import WARM_UP, Counting, Setup, counts_of, protection
from benchmarks.turns import same_weights, take_turns
from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, Verdict, abft
from lightning_llmft.measure.scan import Scan

Figures = Iterator[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Size:
    """Attributes:
    full: Trains every weight, under Lightning.
    block, blocks: The steps that are timed. Fifty hold one snapshot.
    repeats: Of whatever is timed or compared outside a run.
    """

    full: Setup
    warm_up: int
    block: int
    blocks: int
    audited_steps: int
    repeats: int

    @property
    def lora(self) -> Setup:
        """The same tokens a step, in four micro-batches."""
        return replace(self.full, framework="trl", lora_rank=16, accumulation=4, rows=self.full.rows // 4)


_LLAMA = Setup(layers=22, width=2048, mlp_width=5632, heads=32, vocabulary=32_000, rows=4, length=1024)
SIZES = {
    "1b": Size(full=_LLAMA, warm_up=WARM_UP, block=5, blocks=10, audited_steps=40, repeats=20),
    "small": Size(full=Setup(layers=2, rows=4), warm_up=2, block=1, blocks=2, audited_steps=3, repeats=3),
}


@dataclass(frozen=True)
class Row:
    """Attributes:
    measure: Yields figures as it finds them, so they outlast a later failure. It raises where a promise is broken.
    share: Of the report's time, against the other rows' shares.
    """

    measure: Callable[[Size, Path], Figures]
    share: float


ROWS: dict[str, Row] = {}


def row(share: float) -> Callable[[Callable[[Size, Path], Figures]], Callable[[Size, Path], Figures]]:
    """The function gets the size, and a folder for its files."""

    def register(measure: Callable[[Size, Path], Figures]) -> Callable[[Size, Path], Figures]:
        ROWS[measure.__name__] = Row(measure, share)
        return measure

    return register


class BrokenPromise(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenPromise(otherwise)


@row(share=200)
def cuda_tests(size: Size, folder: Path) -> Figures:
    command = [sys.executable, "-m", "pytest", "tests/cuda", "-v", "--color=no", "--continue-on-collection-errors"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if size.full.device == "cpu" else {}
    outcomes = dict.fromkeys(("passed", "failed", "error", "skipped"), 0)
    with (
        (folder / "pytest.log").open("w", buffering=1) as log,
        subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            env=os.environ | hidden | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as tests,
    ):
        for line in tests.stdout:
            log.write(line)
            if ended := re.match(r"tests/\S+::.*? (PASSED|FAILED|ERROR|SKIPPED)\b", line):
                outcomes[ended[1].lower()] += 1
                yield outcomes
    require(tests.returncode == 0, f"pytest exited with {tests.returncode}; see {log.name}")
    require(outcomes["passed"] or hidden, f"no test ran; see {log.name}")


@row(share=60)
def screen(size: Size, _: Path) -> Figures:
    device = "cpu" if size.full.device == "cpu" else "cuda:0"
    command = [sys.executable, "-m", "lightning_llmft", "screen", "--json", f"--device={device}"]
    outcome = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    formats = outcome["devices"][0]["formats"] if outcome["devices"] else {}
    yield {"verdict": outcome["summary"], "seconds": outcome["seconds"]}
    yield {f"{name}, catches 1 in": found["catches_one_in"] for name, found in formats.items()}
    require(outcome["verdict"] == "good", outcome["summary"])


def _overhead(setup: Setup, size: Size, warm_up: int) -> Figures:
    yield {"set-up": str(setup)}
    callbacks = protection()
    with setup.run() as bare, setup.run(callbacks) as protected:
        for run in (bare, protected):
            run.advance(warm_up)
        before = counts_of(callbacks)
        step, ratios = take_turns({"bare": bare, "protected": protected}, size.block, size.blocks)
        added = counts_of(callbacks) - before
    ratio = ratios["protected"]
    yield {
        "bare step, ms": step * 1e3,
        "protected over bare, median": ratio.median,
        "its quartiles": [ratio.low, ratio.high],
        "its mean, with snapshots and replays": ratio.mean,
        "steps, snapshots, replays": [int(added[name]) for name in ("steps", "snapshots", "replays")],
        "bare and a plain copy of the state over bare, median": ratios["plain copy"].median,
    }


@row(share=60)
def full_training(size: Size, _: Path) -> Figures:
    # Until after the second snapshot, since the first two also allocate and pin their buffers.
    yield from _overhead(size.full, size, size.warm_up + size.block * size.blocks)


@row(share=80)
def lora(size: Size, _: Path) -> Figures:
    yield from _overhead(size.lora, size, size.warm_up)


def _gauged(setup: Setup, callbacks: Sequence[Any]) -> MemoryGauge:
    """Marks after the self-test, after a step with a snapshot, and after a plain one."""
    gauge, exits = MemoryGauge(setup.device), ExitStack()

    @contextmanager
    def marking(number: int) -> Iterator[None]:
        if number == 0:
            exits.enter_context(gauge.running())
        yield
        gauge.mark()
        if number == 2:
            exits.close()

    with setup.run(callbacks) as run:
        for number, steps in enumerate((2, 1, 1)):
            run.advance(steps, within=marking(number))
        # Lightning moves a model to the device within the gauge, but this one was made there.
        weights = sum(weight.nbytes for weight in run.model.parameters())
    gauge.held, gauge.peaks = ([weights + size for size in sizes] for sizes in (gauge.held, gauge.peaks))
    return gauge


@row(share=40)
def device_memory(size: Size, folder: Path) -> Figures:
    # On a CPU, snapshots in host memory would count as the device's.
    place = {"snapshot_dir": folder} if size.full.device == "cpu" else {}
    for name, setup in (("full", size.full), ("LoRA", size.lora)):
        # Libraries allocate their workspaces once, for whichever run comes first.
        _gauged(setup, ())
        bare, protected = _gauged(setup, ()), _gauged(setup, protection(snapshot_every=2, **place))
        peak = max(bare.peaks)
        yield {
            f"{name}: bare peak, GB": peak / 1e9,
            f"{name}: kept between steps, % of it": 100 * (protected.held[-1] - bare.held[-1]) / peak,
            f"{name}: peak of a step rises by, % of it": 100 * (max(protected.peaks[1:]) - max(bare.peaks[1:])) / peak,
            f"{name}: peak of the self-test rises by, % of it": 100 * (protected.peaks[0] - bare.peaks[0]) / peak,
        }


def _seconds(work: Callable[[], object], size: Size) -> float:
    """The median of a call, with the wait for its end. The first calls compile kernels, and are left out."""
    times = []
    for _ in range(2 + size.repeats):
        started = time.perf_counter()
        work()
        if size.full.device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


@row(share=25)
@torch.no_grad()
def scan(size: Size, _: Path) -> Figures:
    weights = list(size.full.model().parameters())
    gradients = [torch.randn_like(weight) for weight in weights]
    state = [*weights, *(torch.randn_like(weight) for weight in weights * 2)]
    flat = torch.cat([tensor.flatten() for tensor in state]).view(torch.float32)
    read = flat.nbytes / _seconds(flat.sum, size)
    yield {"a plain read, GB/s": read / 1e9}
    for name, kind, tensors, partners in (
        ("weights and moments", Scan(checksums=True, peaks=True), state, None),
        ("gradients", Scan(checksums=True, peaks=True, moments=True), gradients, weights),
    ):
        seconds = _seconds(lambda: kind(tensors, partners).result(), size)  # noqa: B023
        rate = sum(tensor.nbytes for tensor in (*tensors, *(partners or ()))) / seconds
        yield {f"{name}, ms": seconds * 1e3, f"{name}, % of the plain read's rate": 100 * rate / read}


def _tokens(setup: Setup) -> Tensor:
    rows = Counting(setup.vocabulary, setup.length)
    return torch.stack([rows[number]["input_ids"] for number in range(setup.rows)]).to(setup.device)


def _kernel_noise(setup: Setup, repeats: int) -> dict[str, Any]:
    model, tokens = setup.model(), _tokens(setup)

    def one_pass() -> tuple[float, Sequence[Tensor]]:
        loss = model(input_ids=tokens, labels=tokens).loss
        return loss.item(), torch.autograd.grad(loss, list(model.parameters()))

    def norm(tensors: Iterator[Tensor]) -> float:
        return float(torch.stack([tensor.float().norm() for tensor in tensors]).norm())

    (first_loss, first), other_losses, distances = one_pass(), 0, []
    for _ in range(repeats):
        loss, gradients = one_pass()
        other_losses += loss != first_loss
        distances.append(norm(map(torch.sub, gradients, first)) / norm(iter(first)))
    return {
        "repeats of one bare pass": repeats,
        "with another loss": other_losses,
        "with other gradients": sum(distance > 0 for distance in distances),
        "largest distance, over the gradient's norm": max(distances),
    }


@row(share=45)
def noise(size: Size, folder: Path) -> Figures:
    yield _kernel_noise(size.full, size.repeats)
    log = folder / "noise-events.jsonl"
    log.unlink(missing_ok=True)
    # A wrong verdict must not end the run that is to count them.
    recovery = DualRecovery(audit_every=1, on_unrecoverable="warn")
    callbacks = [FaultDetector(verbose=False, event_log=log), recovery]
    with size.full.run(callbacks) as run:
        run.advance(size.audited_steps)
    events = [json.loads(line) for line in log.read_text().splitlines()]
    blames = [incident for incident in recovery.incidents if incident.verdict != Verdict.REPRODUCIBLE]
    yield {
        "steps, each replayed": size.audited_steps,
        "tolerance": max((event["tolerance"] for event in events if "tolerance" in event), default=None),
        "alarms": int(counts_of(callbacks)["alarms"]),
        "false blames": len(blames),
    }
    require(not blames, f"the device was blamed with no fault injected: {blames and blames[0].message}")


def _repair(size: Size, site: str, bits: str, verdict: str, action: str) -> Figures:
    """With deterministic algorithms, so that the run can be held to the clean one's bits."""
    step = size.warm_up
    injector = FaultInjector([Fault(step=step, site=site, parameter="*.layers.1.mlp.up_proj.*", bits=bits, count=10)])
    callbacks = protection()
    with ExitStack() as exits:
        exits.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        clean, struck = (exits.enter_context(size.full.run(one)) for one in ((), [injector, *callbacks]))
        clean.advance(step)
        started = time.perf_counter()
        clean.advance(2)
        bare = (time.perf_counter() - started) / 2
        struck.advance(step + 2)
        is_exact = same_weights(clean, struck)
    incidents = [one for one in callbacks[-1].incidents if one.verdict != Verdict.REPRODUCIBLE]
    found = [(one.step, one.verdict, one.action) for one in incidents]
    yield {"elements flipped": len(injector.flips), "incidents": [one.message for one in incidents]}
    require(found == [(step, verdict, action)], f"expected one {action} at step {step}, with the verdict {verdict}")
    yield {
        "repair, s": incidents[0].seconds,
        "repair, in bare steps": incidents[0].seconds / bare,
        "the clean run's bits": is_exact,
    }
    require(is_exact, "the weights differ from the clean run's")


@row(share=30)
def replay(size: Size, _: Path) -> Figures:
    yield from _repair(size, "weight_grad", "top_exponent", "transient", "replay")


@row(share=30)
def rollback(size: Size, _: Path) -> Figures:
    yield from _repair(size, "weight", "mantissa", "corrupt_state", "rollback")


@row(share=45)
@torch.no_grad()
def abft_kernel(size: Size, _: Path) -> Figures:
    setup = size.full
    model, tokens = setup.model().eval(), _tokens(setup)
    layer = nn.Sequential(nn.Linear(setup.width, setup.vocabulary, False, setup.device, setup.dtype))
    cases = {
        "one product of 16 rows": (layer, torch.randn(16, setup.width, device=setup.device, dtype=setup.dtype)),
        "a pass of one token a row": (model, tokens[:, :1]),
        "a pass of one whole row": (model, tokens[:1]),
    }
    for (name, (module, inputs)), scheme in itertools.product(cases.items(), ("fused", "global")):
        bare = _seconds(lambda: module(inputs), size)  # noqa: B023
        with abft.protect(module, scheme, verbose=False) as checks:
            checked = _seconds(lambda: module(inputs), size)  # noqa: B023
        yield {f"{name}, bare, ms": bare * 1e3, f"{name}, {scheme} over bare": checked / bare}
        require(not checks.detections, f"false alarm in {name}: {checks.detections[:1]}")
    fault = Fault(step=0, site="matmul", module="lm_head", bits="top_exponent", count=10)
    with abft.protect(model, "fused", verbose=False) as checks:
        expected = model(tokens[:, :1]).logits
        with FaultInjector([fault]).inference(model):
            is_exact = torch.equal(model(tokens[:, :1]).logits, expected)
    is_repaired = is_exact and [found.repaired for found in checks.detections] == [True]
    yield {"a wrong product is repaired": is_repaired}
    require(is_repaired, f"the detections were {checks.detections}")
