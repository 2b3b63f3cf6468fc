"""The progress records of real runs."""

import math
from itertools import count

import pytest
import torch

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from lightning_llmft.engine import progress
from tests.ranks import on_ranks, rank
from tests.reports.runs import LOG, Page, records, train
from tests.support import WIDTH, TinyLM, fit, from_all_ranks, gradient_fault


def written(path=LOG):
    return [row for row in records(path) if row["event"] == "progress"]


def losses(path=LOG):
    return {step: loss for row in written(path) for step, loss in enumerate(row["losses"], row["first_step"])}


def sizes(path=LOG):
    columns = ((row["blocks"], *column) for row in written(path) for column in row["sizes"])
    return {(first, block): size for blocks, first, _, tenths in columns for block, size in zip(blocks, tenths)}  # noqa: B905


def logged(run):
    return {step: row["loss_step"] for step, row in run.logged if "loss_step" in row}


def test_the_loss_is_that_of_the_repaired_steps_and_the_map_shows_the_fault(runs):
    log = runs / "repaired" / LOG
    assert losses(log) == pytest.approx(logged(fit(steps=10)), rel=1e-4)
    assert written(log)[0]["blocks"] == ["embed", "blocks.0", "blocks.1", "norm", "head"]
    assert [cell for cell, size in sizes(log).items() if size > 10] == [(4, "blocks.0")]
    [row], end = written(log), records(log)[-1]
    assert (row["steps"], row["checked"], row["seconds"]) == (10, 1, pytest.approx(end["seconds"], abs=1e-3))


def test_progress_precedes_a_stop(runs):
    assert [row["event"] for row in records(runs / "stuck" / LOG)[-3:]] == ["progress", "stop", "end"]
    assert list(losses(runs / "stuck" / LOG)) == list(range(7))


def test_a_slow_run_has_a_heartbeat_and_a_long_one_wider_columns(monkeypatch):
    class Clock:
        monotonic = count(0, 25).__next__

    monkeypatch.setattr(progress, "time", Clock)
    monkeypatch.setattr(progress, "_COLUMN_SHARE", 0.5)
    fit([FaultDetector()], steps=10)
    assert [len(row["losses"]) for row in written()] == [3, 3, 3, 1]
    spans = [(first, last) for row in written() for first, last, _ in row["sizes"]]
    assert spans == [(0, 0), (1, 1), (2, 3), (4, 6), (7, 9)]


def test_what_is_not_finite_shows():
    fault = Fault(step=3, site="activation", module="blocks.1.mlp.0", corruption=lambda values, _: values * math.nan)
    fit([FaultInjector([fault]), FaultDetector()], steps=4)
    assert losses()[3] == "nan" and sizes()[3, "blocks.1"] == progress.NOT_FINITE and sizes()[2, "blocks.1"] < 10
    assert "The last loss, at step 3, is not finite" in Page(".")["trust"]


class Switching(TinyLM):
    """Uses one of two further layers, as a model with experts does."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, tokens):
        return self.head(self.experts[self.global_step % 2](self.norm(self.blocks(self.embed(tokens)))))


def test_a_column_keeps_its_peak_when_the_tensors_change(monkeypatch):
    monkeypatch.setattr(progress, "_COLUMN_SHARE", 0.5)
    fault = gradient_fault(4, parameter="experts.0.weight")
    fit([FaultInjector([fault]), DualRecovery(probation=0)], Switching, steps=8)
    assert [cell for cell, size in sizes().items() if size > 30] == [(4, "experts.0")]
    assert (4, "experts.1") in sizes()


def test_steps_that_a_rollback_replaces_are_marked():
    fault = Fault(step=4, site="operator", operator="product", corruption=lambda values, _: values * 1.25)
    train(".", [FaultInjector([fault, gradient_fault(8)]), DualRecovery(probation=2)], 10)
    assert [(row["step"], row["undone_since"]) for row in written()] == [(8, 4), (10, None)]
    page = Page(".")
    assert page.answers == ("Yes", "None") and "loss of steps that were undone" in page["loss"]


@pytest.mark.slow
@on_ranks(3)
def test_ranks_log_their_mean_loss_and_the_page_shows_another_ranks_fault():
    callbacks = [FaultInjector([gradient_fault(3, rank=2)]), DualRecovery(probation=0)]
    seen = []

    class Noting(TinyLM):
        def on_train_batch_end(self, output, *_):
            seen.append(float(output["loss"]))

    fit(callbacks, Noting, steps=5, strategy="ddp", devices=3)
    means = [sum(step) / 3 for step in zip(*from_all_ranks(seen), strict=True)]
    if rank() == 0:
        assert list(losses().values()) == pytest.approx(means, rel=1e-4)
        assert max(sizes().values()) < 10
        page = Page(".")
        assert page.answers == ("Yes", "None") and "(rank 2)" in page["drill"]
        assert '<path class="shade5" d="M3 1h1' in page.source("map")
