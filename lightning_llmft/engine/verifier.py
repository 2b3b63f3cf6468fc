"""Checksums of the live state, and when they must be taken."""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_llmft.engine.own_changes import OwnChanges
from lightning_llmft.engine.write_trace import WriteTrace
from lightning_llmft.errors import LLMFTWarning
from lightning_llmft.measure.index import TensorIndex, TrainingState
from lightning_llmft.measure.pending import Pending, ready
from lightning_llmft.measure.rotation import Rotation, Selection
from lightning_llmft.measure.scan import Checksums, Rows, Scan, checksums
from lightning_llmft.measure.stats import Series, Sizes
from lightning_llmft.pytorch.modules import matching
from lightning_llmft.pytorch.offloading import offloaded_tensors
from lightning_llmft.text import counted, listed

_NO_SUMS = Series((), np.zeros(0, np.int64))
_CHECK, _PEAKS, _CHECK_WITH_PEAKS = Scan(checksums=True), Scan(peaks=True), Scan(checksums=True, peaks=True)
# After an edit, the recipe is watched closely for this many steps, as it is in its first.
_FIRST_STEPS, _STEPS_AFTER_EDIT = 2, 100


@dataclass(frozen=True)
class StateChecksums:
    """The state as some update or edit left it."""

    sums: Pending[Series]
    sizes: Pending[Sizes]


class StateVerifier:
    """Holds the checksums that the live state should have, and compares it with them.

    A scan that is not ``complete`` leaves out frozen tensors, which keep the checksums of their last turn.

    Attributes:
        accepted: The state after the last update or edit.
        self_updating: Tensors that the recipe itself changes during a step.
        coverage: For the start line.
        is_complete: Whether the last scan left nothing out.
        found_late: Tensors whose damage waited for their turn, so that steps have run on it.
        wrong_at_access: Of the last comparison's tensors, those that were wrong before any code asked for them, each
            with the checksum that it had then.
    """

    accepted: StateChecksums

    def __init__(
        self, state: TrainingState, self_updating: Sequence[str], *, with_checksums: bool, rotates: bool = True
    ) -> None:
        self.state = state
        self._with_checksums, self._rotates = with_checksums, rotates
        names = list(state.model_slots())
        self.self_updating = {name for pattern in self_updating for name in matching(names, pattern, "`self_updating`")}
        self.own_changes = OwnChanges(self.self_updating)
        self.is_complete = True
        self.found_late: set[str] = set()
        self._steps, self._wary_until = 0, float(_FIRST_STEPS)
        self._expected = ready(_NO_SUMS)
        self._index = state.index()
        self._writes = WriteTrace(state, self._before_access)
        self._rotation = Rotation(self._index, ())
        self._is_planned = False
        # Frozen tensors that take no turns: those whose checksums have changed, and for a while those that Python
        # code has had its hands on, each with that step.
        self._restless: set[str] = set()
        self._accessed: dict[str, int] = {}
        self._is_unscanned = False
        # For each tensor that was unverified when code asked for it: its checksums then, and the expected ones.
        self._at_access: dict[str, tuple[Pending[Checksums], Pending[Series]]] = {}
        self.wrong_at_access: Checksums = {}
        self.coverage = "checksums cover the weights, buffers and optimizer state"
        if with_checksums and (on_disk := [one.name for one in offloaded_tensors(state.model) if one.store is None]):
            self.coverage += f", but for {counted(len(on_disk), 'tensor')} on disk"
            warnings.warn(
                f"Weights that are offloaded to disk get no checksum and no snapshot, so damage to their files, or to "
                f"the system's cache of those, is neither found nor repaired: {listed(on_disk)}. Those offloaded to "
                "host memory are covered.",
                LLMFTWarning,
                stacklevel=2,
            )

    # The checksums.

    @property
    def unread(self) -> Collection[str]:
        """The tensors that the last scan may have left out."""
        return () if self.is_complete else self._rotation.resting

    @property
    def sums(self) -> Series:
        return self._expected.result()

    def accept(self, *, complete: bool = True) -> StateChecksums:
        """Takes the live state for the right one."""
        # What the last check left out may be wrong.
        self._plan(self.state.index(), complete := complete or (self.is_wary and self.is_complete))
        rotation, before = self._rotation, self._expected
        selection = rotation.everything if complete and self._with_checksums else rotation.awake
        rows = self._scan(_CHECK_WITH_PEAKS if self._with_checksums else _PEAKS, selection)
        places, updated = selection.places, self._index.updated
        self._writes.note_versions(self._index)

        def sizes(found: Rows) -> Sizes:
            return {name: Series(names, found.peaks[places.searchsorted(at)]) for name, (names, at) in updated.items()}

        def wake_changed(sums: Series) -> Series:
            self._wake(differing(before.result(), sums) if before.result().names else [])
            return sums

        if complete and rotation.resting:
            self._expected = self._expected.then(wake_changed)
        self.accepted = StateChecksums(self._expected, rows.then(sizes))
        return self.accepted

    def accept_as_checked(self) -> None:
        """Takes the state as the last check found it, so that what has changed since still counts as an edit."""
        self.accepted = StateChecksums(self._expected, self.accepted.sizes)

    def start_check(self, *, complete: bool = True) -> Pending[list[str]]:
        """The result names what a step changed. Each change is reported once."""
        own = self.own_changes.excused(self.state.index()) if self.own_changes.guarded else self.self_updating
        changed = self.start_comparison(complete or self.is_wary, takes_turn=True)
        return changed.then(lambda names: [name for name in names if name not in own])

    def adopt(self, names: Sequence[str]) -> None:
        """The recipe has proved to change these within a step."""
        self.own_changes.adopt(names, self.state.index())
        if self.own_changes.guarded:
            self._writes.listen()

    def start_comparison(self, complete: bool, *, takes_turn: bool = False) -> Pending[list[str]]:
        """The result names all that has changed since the last scan, whoever did it."""
        before, unread = self._expected, self._rotation.resting if not (complete and self.is_complete) else ()
        self._plan(self.state.index(), complete)
        if not self._with_checksums:
            self.note_versions()
            return ready([])
        rotation = self._rotation
        partial = rotation.turn(self._steps) if takes_turn else rotation.awake
        self._scan(_CHECK, rotation.everything if complete else partial)
        if complete or not takes_turn or self._writes.index is not self._index:  # otherwise the update notes them
            self._writes.note_versions(self._index)
        at_access, self._at_access = self._at_access, {}

        def compare(after: Series) -> list[str]:
            wrong = self.wrong_at_access = _wrong_among(at_access)
            if changed := list(dict.fromkeys([*differing(before.result(), after), *wrong])):
                self.found_late.update(name for name in changed if name in unread or name in wrong)
                self._wake(changed)
                if not self.self_updating.issuperset(changed):
                    # If that was the recipe's doing after all, it will be known for that the next time.
                    self.grow_wary()
            return changed

        return self._expected.then(compare)

    def _scan(self, scan: Scan, selection: Selection) -> Pending[Rows]:
        rows = scan(selection.tensors, None, selection.homes)
        before, names, places = self._expected, self._index.names, selection.places
        self.is_complete = len(places) == len(names)
        if self.own_changes.guarded:
            self.own_changes.note_scan(self._index)

        def merge(found: Rows) -> Series:
            if len(places) == len(names):
                return Series(names, found.checksums)
            values = before.result().aligned(names)
            values[places] = found.checksums
            return Series(names, values)

        if self._with_checksums:
            self._expected = rows.then(merge)
        return rows

    # Frozen tensors.

    def _plan(self, index: TensorIndex, complete: bool) -> None:
        rotation, self._index = self._rotation, index
        self._wake(rotation.written(), for_good=False)
        if complete and self._accessed and self._steps - min(self._accessed.values()) > _STEPS_AFTER_EDIT:
            self._accessed, self._is_planned = {}, False
        if self._is_planned and index is rotation.index:
            return
        candidates = index.frozen - self._restless - self._accessed.keys() - self.self_updating
        candidates = candidates if self._rotates else set()
        if not complete:  # only a tensor whose checksum is known can rest
            candidates = {name for name in candidates if rotation.resting.get(name) is index.slots[name].tensor}
        self._rotation, self._is_planned = Rotation(index, candidates, are_verified=complete), True
        if self._rotation.resting:
            self._writes.listen()

    def _wake(self, names: Sequence[str], *, for_good: bool = True) -> None:
        if woken := [name for name in names if name in self._rotation.resting]:
            self._restless.update(woken if for_good else ())
            self._accessed |= dict.fromkeys(woken, self._steps)
            self._is_planned = False

    # User code.

    @property
    def is_wary(self) -> bool:
        """Whether user code may write unseen, so that every scan is complete, and each run of it is between two."""
        return self._steps < self._wary_until

    @property
    def is_new(self) -> bool:
        return not self._steps

    @property
    def stays_wary(self) -> bool:
        return self._wary_until == math.inf

    def end_step(self, *, wrapper_holds_views: bool) -> None:
        self._steps += 1
        self.found_late.clear()
        # A tensor that shares its memory with another of the user's can be written through that.
        if self._steps == _FIRST_STEPS and not wrapper_holds_views and self._index.has_aliases():
            self._wary_until = math.inf

    def grow_wary(self, *, for_good: bool = False) -> None:
        self._wary_until = max(self._wary_until, math.inf if for_good else self._steps + _STEPS_AFTER_EDIT)

    def note_versions(self) -> None:
        """Writes up to now are no longer taken for edits. The next checksums still see them."""
        self._index = self.state.index()
        self._writes.note_versions(self._index)

    def trace_access(self, *, is_unscanned: bool = False) -> None:
        """Until ``touched`` is called, it also counts a tensor whose memory any code asks for.

        The state ``is_unscanned`` if a pass has run since its last scan.
        """
        self._writes.count_accesses()
        self._is_unscanned = is_unscanned

    def _before_access(self, storage: int) -> None:
        """Verifies its tensors, or a fault that nobody has found yet would pass for an edit."""
        if self.own_changes.guarded:
            self.own_changes.note_access(self._writes.index.storages.get(storage, ()))
        if not (self._is_unscanned or self._rotation.resting):
            return
        for name in (names := self._writes.index.storages.get(storage, ())):
            is_unverified = self._is_unscanned or (name in self.unread and name not in self._accessed)
            is_wanted = self._with_checksums and name not in self._at_access and name not in self.self_updating
            if is_unverified and is_wanted and self._writes.is_unwritten(name):
                self._at_access[name] = ready({}), self._expected  # the scan may ask for this very memory
                self._at_access[name] = checksums({name: self._writes.index.slots[name].tensor}), self._expected
                if self._is_unscanned:
                    self.grow_wary()  # one scan of it all is cheaper than one of each tensor
        self._wake(names, for_good=False)

    def touched(self) -> list[str]:
        """What Python code may have written to since the last scan or ``note_versions``."""
        self._is_unscanned = False
        return self._writes.touched()

    def close(self) -> None:
        self._writes.close()


def differing(before: Series, after: Series) -> list[str]:
    if before.names is after.names or before.names == after.names:
        return [after.names[place] for place in (before.values != after.values).nonzero()[0]]
    old, new = before.by_name(), after.by_name()
    return [name for name in old | new if old.get(name) != new.get(name)]


def _wrong_among(scans: dict[str, tuple[Pending[Checksums], Pending[Series]]]) -> Checksums:
    expected = {sums: sums.result().by_name() for sums in {sums for _, sums in scans.values()}}
    found = {name: scan.result()[name] for name, (scan, _) in scans.items()}
    return {name: value for name, value in found.items() if value != expected[scans[name][1]].get(name, value)}
