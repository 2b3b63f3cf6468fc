"""The closed loop as the run goes forward: it records steps and edits, and takes snapshots."""

from typing import Any

from lightning_llmft.engine.between_steps import Changes
from lightning_llmft.engine.events import SelfTest
from lightning_llmft.engine.write_trace import PARAMETER_GROUPS
from lightning_llmft.errors import UnsupportedSetup
from lightning_llmft.recovery.python_state.optimizers import OtherOptimizers
from lightning_llmft.recovery.replay import self_test_failure
from lightning_llmft.recovery.stagewise import Stagewise
from lightning_llmft.text import listed


class RecoveryPolicy(Stagewise):
    recovers = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._other_optimizers = OtherOptimizers(self._executor.loop, self._sink, self._log, self._python_state)

    @property
    def is_cautious(self) -> bool:
        """An edit would keep a fault that was not found before it. A step that follows an edit is no clean one."""
        return self._edits_recur

    def wants_verified_state(self) -> bool:
        return self._schedule.is_due()

    def begin_micro_batch(self, batch: Any, label: str, *, adds_to_gradients: bool, context: Any) -> None:
        self._snapshot_if_due()
        self._log.begin_micro_batch(batch, context, label, adds_to_gradients)
        if self._probes.own:
            self._probes.own.thorough, self._probes.own.watches_reduce = self._is_audit_due(), False

    def end_micro_batch(self, *, ends_step: bool, repeatable: bool) -> None:
        self.snapshots.finish_copies()
        repeatable &= not self._other_optimizers.take_unrepeated()
        repeatable &= not (self._log.current and self._log.current.ran_short)
        self._log.end_micro_batch(ends_step)
        if ends_step:
            self._schedule.end_step()
            self._schedule.cut_off |= not repeatable or self._tolerance.has_just_settled
            self._rollback.end_step()
            if self._attributes.closely and self._tolerance.is_measured and repeatable:
                self._test_update()

    def end_pass(self, *, is_dropped: bool) -> None:
        self._log.end_pass()
        if is_dropped:
            self._log.note_dropped()

    def before_user_code(self, *, thorough: bool) -> None:
        self._log.before_user_code(thorough=thorough)

    def after_user_code(self) -> None:
        self._schedule.cut_off |= self._log.after_user_code()

    def note_changes(self, changes: Changes) -> None:
        (edits, damage), is_alone = changes, self._collectives.is_alone
        self._schedule.cut_off |= bool(edits)
        if edits and (damage or not is_alone or self._log.current is not None):
            self._log.note_edits(edits)
        spoils = any(name in damage for name in edits) or (damage and PARAMETER_GROUPS in edits)
        if spoils or not is_alone:
            self._consensus.damage += damage
            self._refuse_spoilt(edits)
            return
        if damage:
            self._incidents.start_clock()
            with self._attribution.repairing(damage):
                self._repair(damage)
        if edits:
            # Now, not at the next step: a checkpoint in between may need a rollback.
            self._snapshot_if_due()

    def note_late_edits(self, edits: list[str]) -> None:
        self._refuse_spoilt(edits)
        self._log.note_late_edits(edits)

    def _refuse_spoilt(self, edits: list[str]) -> None:
        if spoilt := [name for name in edits if name in self._consensus.damage]:
            self._health.damage()
            self._consensus.failure = f"your code edited {listed(spoilt)}, which was damaged."
        elif self._consensus.damage and PARAMETER_GROUPS in edits:  # earlier steps cannot run with the new ones
            self._health.damage()
            damaged = listed(self._consensus.damage)
            self._consensus.failure = f"your code changed {PARAMETER_GROUPS} before the damage to {damaged} was found."

    def _snapshot_if_due(self) -> None:
        if self._schedule.is_due() and not self._consensus.damage:
            try:
                self._schedule.take()
            except (OSError, UnsupportedSetup) as error:
                if isinstance(error, OSError) and self._schedule.put_off(error):
                    return
                self._consensus.failure = f"no snapshot could be taken. {error}"
                if self._collectives.is_alone:
                    self.review()

    def close(self) -> None:
        self._probes.operators.repairs, self._sampling.probation_until = False, 0
        self._sampling.near_misses_left = 0
        self._recomputed.close()
        self._other_optimizers.close()
        self._log.close()
        self.snapshots.close()

    def _test_update(self) -> None:
        """The second half of the self-test: the update, with its hooks, must repeat as well."""
        self._attributes.closely = False
        if not self._tolerance.is_present:
            self._incidents.start_clock()
            self._probes.operators.is_on = self._sampling.is_on_probation
            step, outcome = self._loop.step - 1, self._rollback.run(None, [])
            moved = self._executor.moved_generators
            if not self._health.is_good or moved:
                if moved or outcome.evidence.no_two_agree:
                    self._return_to_good_state(outcome)
                    raise self_test_failure("optimizer step", moved)
                self._conclude(step, "the self-test could not repeat it", outcome.evidence, outcome)
            if outcome.evidence.state_is_wrong:
                self._conclude(step, "the self-test gave another result", outcome.evidence, outcome)
        self._sink.event(SelfTest(self._tolerance.value))
