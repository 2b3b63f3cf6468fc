"""Finding the attributes that user code changes, so that steps which run again see them as they were."""

from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from lightning_llmft.engine.events import Rewinds
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.pytorch.registers import GENERATORS
from lightning_llmft.pytorch.writes import listen
from lightning_llmft.recovery.python_state.cells import EVERYTHING, NOTHING, SMALL_TENSORS, Cell, Cells
from lightning_llmft.recovery.python_state.saved import accesses, note_access
from lightning_llmft.recovery.python_state.state import PythonState, WatchedScan
from lightning_llmft.text import listed

_hooks_of = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
# transformers adds it again whenever checkpointing is switched back on, as DPO and GRPO do in every step.
_IDEMPOTENT_HOOK = "make_inputs_require_grads"


class AttributeWatch:
    """Looking at every attribute is too slow for every step. So the first step is watched closely, and later
    changes are found against the newest snapshot, before anything runs again.

    Attributes:
        closely: Whether each micro-batch is still being watched.
        late: Attributes first seen to change since the newest snapshot, with the values that they had there.
        not_rewound: Names of what changed since then and cannot be put back.
    """

    def __init__(self, loop: Loop, sink: Sink, python_state: PythonState) -> None:
        self._loop, self._sink, self._python_state = loop, sink, python_state
        self.closely = True
        self.late: Cells = {}
        self.not_rewound: list[str] = []
        self._before_step: Cells | None = None
        self._last_scan: WatchedScan | None = None
        self._is_between_steps = False
        self._hook_tables: tuple[TensorIndex | None, list[Any]] = None, []
        self._at_snapshot: WatchedScan | None = None
        self._hooks = 0
        self._listening = ExitStack()
        self.close = self._listening.close

    @property
    def hooks_changed(self) -> bool:
        """Since the newest snapshot. Hooks are not rewound."""
        return self._hook_count() != self._hooks

    def begin_micro_batch(self) -> None:
        if self.closely:
            self._before_step = self._python_state.scan(EVERYTHING)

    def end_micro_batch(self) -> None:
        self.learn()
        self._before_step = None

    def learn(self) -> None:
        """Follows what a closely watched micro-batch has changed so far."""
        if self._before_step is None:
            return
        changed = self._python_state.changed_between(self._before_step, self._python_state.scan(EVERYTHING))
        for cell, old in list(changed.items()):
            if old and cell.holds(old) and isinstance(old.value, GENERATORS):
                self._python_state.leave_alone(old.value)
                del changed[cell]
        self._follow(changed)

    def learn_late(self) -> bool:
        """Follows what has changed since the newest snapshot. Returns whether there is something new."""
        self.learn()
        if self._at_snapshot is None:
            return False
        changed, _ = self._since(self._at_snapshot, SMALL_TENSORS)
        found = self._follow(changed)
        self.late |= found
        partial = [cell for cell, old in self.late.items() if old and not old.is_whole and cell.holds(old)]
        self.not_rewound = [str(cell) for cell in (*changed, *partial) if cell not in found or cell in partial]
        if lost := [str(cell) for cell in partial if cell in found]:
            message = (
                f"step {self._loop.step}: no copy was kept of the large tensors in {listed(lost)}, so a step that "
                "runs again before the next snapshot may change them twice. Pass them to DualRecovery(track=[...])."
            )
            self._sink.event(Rewinds(lost, message=message))
        return bool(found)

    def uncopied_changes(self) -> list[str]:
        """Attributes with large tensors that have changed since the newest snapshot, and were not copied before."""
        if self._at_snapshot is None or self.closely:
            return []
        changed, _ = self._since(self._at_snapshot, SMALL_TENSORS)
        return [str(cell) for cell, old in changed.items() if old and not old.is_whole and cell.holds(old)]

    def note_snapshot(self) -> bool:
        """Returns whether anything changed unnoticed, so that older steps should not run again."""
        changed, self._at_snapshot = self._since(self._at_snapshot, SMALL_TENSORS)
        self._follow(changed)
        self._hooks = self._hook_count()
        self.late, self.not_rewound = {}, []
        return bool(changed)

    def before_user_code(self) -> None:
        if self._last_scan is None or not self._last_scan.is_current():
            self._last_scan = self._python_state.watched_scan(NOTHING)
        if accesses and not self._is_between_steps:
            self._listening.callback(listen(note_access))
        self._is_between_steps = True

    def after_user_code(self) -> bool:
        """Returns whether it changed something that was not followed yet."""
        changed: Cells = {}
        self._listening.close()
        if self._is_between_steps:
            changed, self._last_scan = self._since(self._last_scan, NOTHING)
            self._python_state.follow(
                {cell: old for cell, old in changed.items() if cell.table.rewind_flags or not cell.is_flag}
            )
        self._is_between_steps = False
        return bool(changed) or self.hooks_changed

    def _since(self, scan: WatchedScan | None, copy_up_to: float) -> tuple[Cells, WatchedScan]:
        """What has changed, and a scan of the present."""
        if scan and scan.is_current():
            return {}, scan
        now = self._python_state.watched_scan(copy_up_to)
        return self._python_state.changed_between(scan.cells, now.cells) if scan else {}, now

    def _follow(self, changed: Cells) -> Cells:
        found = {cell: old for cell, old in changed.items() if not cell.is_flag or self._may_rewind_flag(cell)}
        if found:
            self._python_state.follow(found)
            names = list(map(str, found))
            self._sink.event(Rewinds(names, message=f"steps change {listed(names)}; replays rewind that too."))
        return found

    def _may_rewind_flag(self, cell: Cell) -> bool:
        # A flag that guards the installation of hooks must stay set, or each replay would install them again.
        return cell.table.rewind_flags and not self.hooks_changed

    def _hook_count(self) -> int:
        if (index := self._loop.state.latest_index) is not self._hook_tables[0]:
            tables = [table for one in index.modules for table in _hooks_of(one)]
            self._hook_tables = index, tables
        tables = [*self._hook_tables[1], *map(attrgetter("_backward_hooks"), index.parameters)]
        return sum(map(_count_hooks, filter(None, tables)))


def _count_hooks(table: dict[int, Any]) -> int:
    hooks = (getattr(hook, "func", hook) for hook in table.values())
    foreign = (hook for hook in hooks if not getattr(hook, "__module__", "").startswith("lightning_llmft."))
    names = [getattr(hook, "__name__", "") for hook in foreign]
    return len(names) - max(names.count(_IDEMPOTENT_HOOK) - 1, 0)
