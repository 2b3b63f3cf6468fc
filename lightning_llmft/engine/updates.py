"""The check of the optimizer's update. A wrong update gets a checksum as if it were right, so no later scan sees it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import compress
from operator import ne
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_llmft.engine.events import UpdateUnchecked
from lightning_llmft.engine.ports import Loop, Sink
from lightning_llmft.engine.verifier import StateChecksums, StateVerifier
from lightning_llmft.measure.index import TensorIndex
from lightning_llmft.measure.pending import Pending, ready
from lightning_llmft.measure.update.adam import AdamPrediction, AdamTensors
from lightning_llmft.measure.update.hooks import UpdateHooks
from lightning_llmft.measure.update.optimizers import algorithm_of
from lightning_llmft.measure.update.shadow import ShadowUpdate
from lightning_llmft.pytorch.writes import listen, storage_key, versions_of
from lightning_llmft.records import Alarm
from lightning_llmft.text import counted, listed

# Where no step runs again, a tensor that fails this many checks in a row is no longer reported.
_REPEATED_FAILURES = 3
_WHOLE_COVERAGE = "Each update is checked."
_ONLY_THOROUGH = "are checked only in sampled steps, because of how their tensors are stored"


class UpdateResult(NamedTuple):
    """Of one step's updates on this rank.

    Attributes:
        wrong: Tensors that are not what the update should have made of them.
        untried: Those among them that differ only from a shadow update which has never matched them yet.
        edited: Others that are not, but that user code had its hands on after the update.
        is_whole: Whether there was an update, and all that was predicted could be compared.
        was_thorough: Whether it had a shadow.
    """

    wrong: list[str]
    untried: list[str]
    edited: list[str]
    is_whole: bool
    was_thorough: bool


class Failure(NamedTuple):
    step: int
    result: UpdateResult


_NO_UPDATE = UpdateResult([], [], [], is_whole=False, was_thorough=False)


@dataclass
class _Update:
    """One optimizer's, from just before its arithmetic until the state is accepted."""

    predictions: list[AdamPrediction]
    shadow: ShadowUpdate | None
    written: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    has_run: bool = False
    is_watched: bool = False


class UpdateCheck:
    """Works out from the optimizer's own inputs what an update should give, and compares the accepted state with that.

    Nothing is carried from one step to the next, so clipping, edits and rollbacks need no account. No collective is
    used, and the results arrive with the next wait.

    Attributes:
        thorough: Whether updates are also applied to copies first, so that any wrong bit is found. It is read as each
            update begins, in steps that run again too.
        has_failed_within: Whether an update of this step is already known to be wrong.
        coverage: A sentence for the start line.
    """

    def __init__(self, loop: Loop, sink: Sink, verifier: StateVerifier, *, is_on: bool = True) -> None:
        self._loop, self._sink, self._verifier = loop, sink, verifier
        # DeepSpeed lends its optimizer other tensors for each update.
        self._is_on = is_on and not loop.parallelism.deepspeed
        self.thorough = self.has_failed_within = False
        self._optimizers: list[Optimizer] = []
        self._algorithms: dict[Optimizer, str] = {}
        self._hooks: dict[Optimizer, UpdateHooks] = {}
        self._tensors: dict[Optimizer, list[AdamTensors]] = {}
        self._updates: dict[Optimizer, _Update] = {}
        self._reached: set[int] = set()
        self._settled: list[Pending[UpdateResult]] = []
        self._stop_listening: Callable[[], None] | None = None
        self._unread: tuple[int, Pending[UpdateResult]] | None = None
        self._failure: Failure | None = None
        self._is_dismissed = False
        self._failures_in_a_row: Counter[str] = Counter()
        self._excused: set[str] = set()
        self._matched: set[str] = set()
        self._told: defaultdict[str, set[str]] = defaultdict(set)
        self.coverage = self._describe_coverage()

    def _describe_coverage(self) -> str:
        if not self._is_on:
            return "Updates are watched only for jumps."
        index, gaps = self._loop.state.index(), []
        for optimizer in self._loop.state.optimizers:
            kind, algorithm = type(optimizer).__name__, algorithm_of(optimizer)
            if algorithm is None:
                gaps.append(f"Updates by {kind} are watched only for jumps.")
            elif algorithm != "Adam":
                gaps.append(f"Updates by {kind} are checked only in sampled steps.")
            elif left_out := [weight for some in _list_tensors(optimizer, index) for weight in some.left_out]:
                self._told[_ONLY_THOROUGH].update(_names(index, left_out))
                which = f"{counted(len(left_out), 'weight')} ({str(left_out[0].dtype).removeprefix('torch.')})"
                gaps.append(f"Updates of {which} are checked only in sampled steps.")
        return " ".join(dict.fromkeys(gaps)) or _WHOLE_COVERAGE

    def gaps(self) -> list[str]:
        found = (
            [] if self.coverage == _WHOLE_COVERAGE else ["Small faults in updates that are not checked in every step."]
        )
        told = {news: names for news, names in self._told.items() if names and news != _ONLY_THOROUGH}
        return found + [f"Updates of {listed(sorted(names))} {news}." for news, names in told.items()]

    # Around the update.

    def watch(self) -> None:
        """Before each micro-batch, since a framework may run that inside the optimizer's step."""
        self._discard()
        self._settled, self.has_failed_within = [], False
        if self._is_on and (optimizers := list(self._loop.state.optimizers)) != self._optimizers:
            self.close()
            self._optimizers = optimizers
            self._algorithms = {one: algorithm for one in optimizers if (algorithm := algorithm_of(one))}
            self._hooks = {one: UpdateHooks(one, self._before, self._after) for one in self._algorithms}
            if (coverage := self._describe_coverage()) != self.coverage:
                self.coverage, message = coverage, f"step {self._loop.step}: the optimizer has changed. {coverage}"
                self._sink.event(UpdateUnchecked([], 0, message=message))
        for hooks in self._hooks.values():
            hooks.move_inside()

    def _before(self, optimizer: Optimizer, is_compiled: bool) -> None:
        index, algorithm = self._loop.state.latest_index, self._algorithms[optimizer]
        tensors = self._tensors.get(optimizer, [])
        if algorithm == "Adam" and not (tensors and tensors[0].index is index):
            tensors = self._tensors[optimizer] = _list_tensors(optimizer, index)
            self._tell(_names(index, (weight for some in tensors for weight in some.left_out)), _ONLY_THOROUGH)
        predictions = [AdamPrediction(some, is_compiled=is_compiled) for some in tensors]
        for prediction in predictions:
            self._tell(_names(index, prediction.left_out), _ONLY_THOROUGH)
        # A second run proves nothing unless it is checked as the first was.
        failure, shadow = self._failure, None
        if self.thorough or (failure and failure.result.was_thorough and failure.step == self._loop.step):
            # Compiled code rounds in its own way.
            shadow = None if is_compiled else ShadowUpdate(optimizer, algorithm, index)
            left_out = shadow.left_out if shadow else index.trained.values()
            self._tell(_names(index, left_out), "cannot be applied to copies, so sampled steps do not repeat them")
        if predictions or shadow:
            self._updates[optimizer] = _Update(predictions, shadow)

    def _after(self, optimizer: Optimizer) -> None:
        """From here on, what Python code writes is the recipe's doing."""
        if (update := self._updates.get(optimizer)) is None:
            return
        update.has_run = True
        is_new = any(prediction.creates_state for prediction in update.predictions)
        if not (is_new or update.shadow or self._loop.has_code_after_update() or self._hooks[optimizer].is_followed()):
            return
        update.is_watched = True
        update.written = update.shadow.written() if update.shadow else []
        for prediction in update.predictions:
            update.written += prediction.written()
        update.versions = versions_of(update.written)
        if self._stop_listening is None:
            self._stop_listening = listen(lambda storage, _: self._reached.add(storage), ("data", "numpy", "data_ptr"))

    def _discard(self) -> None:
        if self._stop_listening:
            self._stop_listening()
        self._updates, self._reached, self._stop_listening = {}, set(), None

    def close(self) -> None:
        self._discard()
        for hooks in self._hooks.values():
            hooks.remove()
        self._optimizers, self._hooks, self._tensors = [], {}, {}

    def settle(self, after: StateChecksums) -> None:
        """Within a step, whose next update may be by the same optimizer."""
        self._settled.append(self._compare(after))

    def read_settled(self) -> None:
        """After a wait that was due anyway."""
        self.has_failed_within = any(part.result().wrong for part in self._settled)

    def finish(self, after: StateChecksums) -> Pending[UpdateResult]:
        """Compares the state that has just been accepted, without a wait."""
        if not self._settled:
            return self._compare(after)
        parts, self._settled = [*self._settled, self._compare(after)], []
        return Pending((), lambda _: _joined([part.result() for part in parts]))

    def _compare(self, after: StateChecksums) -> Pending[UpdateResult]:
        updates, reached = [one for one in self._updates.values() if one.has_run], self._reached
        self._discard()
        if not updates:
            return ready(_NO_UPDATE)
        index = self._loop.state.latest_index
        rewritten: list[Tensor] = []
        for update in updates:
            if (versions := versions_of(update.written)) != update.versions:
                rewritten += compress(update.written, map(ne, versions, update.versions))
        compared = [
            prediction.compare(index, may_have_moved=update.is_watched)
            for update in updates
            for prediction in update.predictions
        ]
        shadows = [update.shadow for update in updates if update.shadow]

        def conclude(_: object) -> UpdateResult:
            unbounded = _names(index, (tensor for found in compared if found for tensor in found.result()))
            differing = [name for shadow in shadows for name in self._differing(shadow, index, after)]
            names = [name for name in dict.fromkeys(unbounded + differing) if name not in self._excused]
            own = self._verifier.self_updating.union(_names(index, rewritten)) if names else set()
            edited = [name for name in names if name in own or storage_key(index.slots[name].tensor) in reached]
            wrong = [name for name in names if name not in edited]
            untried = [name for name in wrong if name not in unbounded and name not in self._matched]
            return UpdateResult(wrong, untried, edited, is_whole=all(compared), was_thorough=bool(shadows))

        if not all(compared):
            self._tell(list(index.trained), "are not checked in steps where your code replaces the optimizer's tensors")
        return Pending((), conclude)

    def _differing(self, shadow: ShadowUpdate, index: TensorIndex, after: StateChecksums) -> list[str]:
        expected, found = shadow.expected(), after.sums.result().by_name()
        sums = {name: expected[id(slot.tensor)] for name, slot in index.slots.items() if id(slot.tensor) in expected}
        self._matched.update(name for name in sums if sums[name] == found[name])
        return [name for name in sums if sums[name] != found[name]]

    # What was found.

    def finish_live(self, step: int, after: StateChecksums) -> None:
        self._unread, self._failure = (step, self.finish(after)), None

    @property
    def failure(self) -> Failure | None:
        """Of the last live update, until it is repaired or excused."""
        if self._unread:
            (step, pending), self._unread = self._unread, None
            result = pending.result()
            self._tell(result.edited, "are not checked in steps where your code changes the result")
            if result.wrong:
                self._failure, self._is_dismissed = Failure(step, result), False
            if result.is_whole and (result.wrong or self._failures_in_a_row):
                self._failures_in_a_row = Counter({name: self._failures_in_a_row[name] + 1 for name in result.wrong})
        return self._failure

    def alarm(self) -> Alarm | None:
        if (failure := self.failure) is None or self._is_dismissed:
            return None
        reason = f"the update gave {listed(failure.result.wrong)} a value that does not follow from its inputs"
        return Alarm(step=failure.step, score=math.inf, reason=reason, kind="update", severe=True)

    def dismiss(self) -> None:
        self._is_dismissed = True
        if repeated := [name for name, count in self._failures_in_a_row.items() if count >= _REPEATED_FAILURES]:
            self.excuse(
                repeated, f"{_REPEATED_FAILURES} times in a row: either a fault is stuck, or the recipe does this"
            )

    def forget(self) -> None:
        """The last live update has been replaced."""
        self._unread = self._failure = None
        self._failures_in_a_row.clear()

    def excuse(self, names: list[str], how: str) -> None:
        self._excused.update(names)
        self._failures_in_a_row.clear()
        self._tell(names, f"are no longer checked, since the check failed {how}")

    def _tell(self, names: list[str], news: str) -> None:
        if new := [name for name in names if name not in self._told[news]]:
            self._told[news].update(new)
            message = f"step {self._loop.step}: updates of {listed(new)} {news}."
            self._sink.event(UpdateUnchecked(new[:20], len(new), message=message))


def _joined(results: list[UpdateResult]) -> UpdateResult:
    if not (results := [one for one in results if one is not _NO_UPDATE]):
        return _NO_UPDATE
    return UpdateResult(
        list(dict.fromkeys(name for one in results for name in one.wrong)),
        [name for one in results for name in one.untried],
        [name for one in results for name in one.edited],
        is_whole=all(one.is_whole for one in results),
        was_thorough=any(one.was_thorough for one in results),
    )


def _list_tensors(optimizer: Optimizer, index: TensorIndex) -> list[AdamTensors]:
    kinds = sorted({bool(group["amsgrad"]) for group in optimizer.param_groups})
    return [AdamTensors(optimizer, index, amsgrad=amsgrad) for amsgrad in kinds]


def _names(index: TensorIndex, tensors: Iterable[Tensor]) -> list[str]:
    wanted = set(map(id, tensors))
    return [name for name, slot in index.slots.items() if id(slot.tensor) in wanted] if wanted else []
