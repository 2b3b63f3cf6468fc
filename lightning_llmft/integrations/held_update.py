"""Accelerate takes DeepSpeed's update within its backward call. Recovery needs it after the verdict."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_llmft.integrations import sources
from lightning_llmft.integrations.deepspeed import MODULE_INTERNALS, Rewinder, free_gathered
from lightning_llmft.integrations.patching import wrap
from lightning_llmft.integrations.support import refusal
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.parallelism import Parallelism
from lightning_llmft.recovery.python_state.cells import Table
from lightning_llmft.recovery.python_state.saved import save_plain


class HeldUpdate:
    """Keeps the update out of each pass, and the engine in line with passes that run again."""

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism, self._engine = parallelism, parallelism.deepspeed
        self.rewinder = Rewinder(self._engine)
        self._has_repeated = self._was_skipped = False

    def searched_tables(self, state: TrainingState) -> list[Table]:
        internals = sources.MODULE_INTERNALS | MODULE_INTERNALS
        # With a table of its own, the engine does not pass for a variable of the user's that nothing rewinds.
        engine = Table("engine", vars(self._engine), save_plain, only=frozenset({"training"}))
        return [*sources.common_searched_tables(state, self._parallelism, internals, internals), engine]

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
        self._follow_state()

    def settle(self) -> None:
        """Before the loop goes on. A rollback may end by putting tensors back, or with a step that has no update."""
        if self._has_repeated:
            self._has_repeated = False
            if self._was_skipped:
                self.rewinder.leave_out_update()
            self._follow_state()

    def _follow_state(self) -> None:
        self.rewinder.follow_state()
        # Under stage 3 a reference model may keep what it has gathered for good, flips included.
        for engine in (one.deepspeed for one in self._parallelism.companions if one.deepspeed):
            free_gathered(engine)
