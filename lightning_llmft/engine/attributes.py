"""Finding the attributes that user code changes, so that steps which run again see them as they were."""

from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.recovery.side_state import EVERYTHING, NOTHING, SMALL_TENSORS, Cell, Cells, SideStateKeeper
from lightning_llmft.text import listed


class AttributeWatch:
    """Looking at every attribute is too slow for every step. So the first step is watched closely, and later
    changes are found against the newest snapshot, before anything runs again.

    Attributes:
        closely: Whether each micro-batch is still being watched.
        late: Attributes first seen to change since the newest snapshot, with the values that they had there.
        not_rewound: Names of what changed since then and cannot be put back.
    """

    def __init__(self, loop: Loop, sink: Sink, side: SideStateKeeper) -> None:
        self._loop, self._sink, self._side = loop, sink, side
        self.closely = True
        self.late: Cells = {}
        self.not_rewound: list[str] = []
        self._before_step: Cells | None = None
        self._before_gap: Cells | None = None
        self._at_snapshot: Cells | None = None
        self._hooks = 0

    @property
    def hooks_changed(self) -> bool:
        """Since the newest snapshot. Hooks are not rewound."""
        return self._hook_count() != self._hooks

    def begin_micro_batch(self) -> None:
        if self.closely:
            self._before_step = self._side.scan(EVERYTHING)

    def end_micro_batch(self) -> None:
        self.learn()
        self._before_step = None

    def learn(self) -> None:
        """Follows what a closely watched micro-batch has changed so far."""
        if self._before_step is not None:
            self._follow(self._side.changed_between(self._before_step, self._side.scan(EVERYTHING)))

    def learn_late(self) -> bool:
        """Follows what has changed since the newest snapshot. Returns whether there is something new."""
        self.learn()
        if self._at_snapshot is None:
            return False
        changed = self._side.changed_between(self._at_snapshot, self._side.scan(SMALL_TENSORS))
        found = self._follow(changed)
        self.late |= found
        partial = [cell for cell, old in self.late.items() if old and not old.is_whole and cell.holds(old)]
        self.not_rewound = [str(cell) for cell in (*changed, *partial) if cell not in found or cell in partial]
        if lost := [str(cell) for cell in partial if cell in found]:
            self._sink.event(
                "rewinds",
                f"step {self._loop.step}: no copy was kept of the large tensors in {listed(lost)}, so a step that "
                "runs again before the next snapshot may change them twice. Pass them to DualRecovery(track=[...]).",
                attributes=lost,
            )
        return bool(found)

    def note_snapshot(self) -> bool:
        """Returns whether anything changed unnoticed, so that older steps should not run again."""
        now = self._side.scan(SMALL_TENSORS)
        changed = {} if self._at_snapshot is None else self._side.changed_between(self._at_snapshot, now)
        self._follow(changed)
        self._at_snapshot, self._hooks = now, self._hook_count()
        self.late, self.not_rewound = {}, []
        return bool(changed)

    def open_gap(self) -> None:
        self._before_gap = self._side.scan(NOTHING)

    def close_gap(self) -> bool:
        """Returns whether code between steps changed something that was not followed yet."""
        scan, self._before_gap = self._before_gap, None
        changed = {} if scan is None else self._side.changed_between(scan, self._side.scan(NOTHING))
        self._side.follow({cell: old for cell, old in changed.items() if cell.table.rewind_flags or not cell.is_flag})
        return bool(changed) or self.hooks_changed

    def _follow(self, changed: Cells) -> Cells:
        found = {cell: old for cell, old in changed.items() if not cell.is_flag or self._may_rewind_flag(cell)}
        if found:
            self._side.follow(found)
            names = list(map(str, found))
            self._sink.event("rewinds", f"steps change {listed(names)}; replays rewind that too.", attributes=names)
        return found

    def _may_rewind_flag(self, cell: Cell) -> bool:
        # A flag that guards the installation of hooks must stay set, or each replay would install them again.
        return cell.table.rewind_flags and not self.hooks_changed

    def _hook_count(self) -> int:
        hooks = (
            hook
            for module in self._loop.state.model.modules()
            for table in (module._forward_hooks, module._forward_pre_hooks)
            for hook in table.values()
        )
        return sum(not getattr(hook, "__module__", "").startswith("lightning_llmft.") for hook in hooks)
