"""Accelerate takes DeepSpeed's update within its backward call. Recovery needs it after the verdict."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_llmft.integrations import sources
from lightning_llmft.integrations.deepspeed import MODULE_INTERNALS, Rewinder
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.support import refusal
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import save_plain


class HeldUpdate:
    """Keeps the update out of each pass, and the engine in line with passes that run again."""

    def __init__(self, engine: Any) -> None:
        self._engine, self.rewinder = engine, Rewinder(engine)
        self._has_repeated = self._was_skipped = False

    def searched_tables(self, state: TrainingState, parallelism: Parallelism) -> list[Table]:
        internals = sources.MODULE_INTERNALS | MODULE_INTERNALS
        # With a table of its own, the engine does not pass for a variable of the user's that nothing rewinds.
        engine = Table("engine", vars(self._engine), save_plain, only=frozenset({"training"}))
        return [*sources.common_searched_tables(state, parallelism, internals, internals), engine]

    @contextmanager
    def in_pass(self, closes_window: bool) -> Iterator[None]:
        calls: list[object] = []
        release = wrap(self._engine, "step", calls.append)
        try:
            yield
        finally:
            release()
        if len(calls) != closes_window:
            what = "a micro-batch that takes DeepSpeed's update before its window is complete"
            if closes_window:
                what = f"a step whose last micro-batch takes {len(calls)} of DeepSpeed's updates"
            advice = "call `accelerator.backward` once in each, and leave accumulation to `accelerator.accumulate`"
            raise refusal([f"{what}: {advice}"])

    def before_repeat(self, *, opens_window: bool, is_skipped: bool) -> None:
        self._has_repeated, self._was_skipped = True, is_skipped
        if opens_window:
            self.rewinder.drop_gradients()
        self.rewinder.follow_state()

    def settle(self) -> None:
        """Before the loop goes on. A rollback may end by putting tensors back, or with a step that has no update."""
        if self._has_repeated:
            self._has_repeated = False
            if self._was_skipped:
                self.rewinder.leave_out_update()
            self.rewinder.follow_state()
