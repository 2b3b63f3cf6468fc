"""From evidence to an incident that every rank records alike, and its verdict in plain words."""

import time
from dataclasses import dataclass, replace

from lightning_llmft.engine.attribution import FaultAttribution, described, is_one_device
from lightning_llmft.engine.verifier import StateVerifier
from lightning_llmft.pytorch.collectives import Collectives, Place
from lightning_llmft.records import Action, Grade, Incident, Verdict
from lightning_llmft.recovery.rollback import Outcome
from lightning_llmft.recovery.strikes import Strikes
from lightning_llmft.recovery.verdict import MOST_ATTEMPTS, Evidence, decide, grade
from lightning_llmft.text import counted, listed


@dataclass(eq=False)
class Incidents:
    _collectives: Collectives
    _verifier: StateVerifier
    _attribution: FaultAttribution
    _strikes: Strikes

    def __post_init__(self) -> None:
        # One process with one device need not say where a fault was.
        places = self._attribution.places()
        self._only_place = places if self._collectives.is_alone and is_one_device(places[0]) else None
        self._started = time.perf_counter()
        self.count = 0
        # Of the latest incident, by rank.
        self.places: dict[int, Place] = {}

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def reach(
        self,
        step: int,
        reason: str,
        evidence: Evidence,
        outcome: Outcome | None,
        unregistered: list[str],
        blamed: list[int] | None,
        probation: int,
    ) -> Incident:
        """``blamed`` overrides the other evidence on who is at fault. A fault starts ``probation`` steps of it."""
        collectives = self._collectives
        everywhere = self._attribution.places(self._verifier.self_updating, of_operators=blamed is not None)
        if blamed is None:
            blamed = self._attribution.peek(self._verifier.self_updating)
            self._attribution.clear()
        # Damage on every rank has come through a collective.
        is_known = decide(evidence)[0] != Verdict.REPRODUCIBLE and (
            collectives.is_alone or len(blamed) < collectives.size
        )
        ranks = blamed if is_known else []
        places = [everywhere[rank] for rank in ranks]
        count = max((self._strikes.count(place) + 1 for place in places), default=0)
        if self._strikes.limit is not None and count > self._strikes.limit:
            evidence = replace(evidence, strikes=count)
        verdict, action = decide(evidence)
        seconds, self._started = time.perf_counter() - self._started, time.perf_counter()
        where = listed(map(described, places, ranks), separator="; ")
        message = f"step {step}: {reason}. " + _explained(evidence, outcome, seconds, where, unregistered)
        if verdict in (Verdict.TRANSIENT, Verdict.CORRUPT_STATE) and places != self._only_place:
            message += f" At fault: {where}." if ranks else " The evidence points to no single rank."
        if count > 1 and not evidence.strikes:
            message += (
                f" That makes {count:,} faults on {'this device' if all(map(is_one_device, places)) else 'these'}."
            )
        is_proof = grade(evidence) == Grade.PROOF
        if is_proof and action != Action.STOP and any(map(self._strikes.is_last_chance, places)):
            message += f" After repeated proof it is on the exclude list{'' if len(ranks) > 1 else ': ' + where}."
        if probation and action in (Action.REPLAY, Action.ROLLBACK):
            message += f" Probation: recent steps are run again, and the next {probation:,} are checked in full."
        place = places[0]._asdict() if ranks else {}
        fields = {"rank": ranks[0] if ranks else None, "message": message, "seconds": seconds, **place}
        fields |= {"verdict": verdict, "action": action, "evidence": grade(evidence).value}
        incident = collectives.broadcast(Incident(step=step, **fields))
        self.count += 1
        self.places = dict(zip(ranks, places, strict=True))
        self._strikes.add(incident, self.places)
        return incident


def _explained(evidence: Evidence, outcome: Outcome | None, seconds: float, place: str, unregistered: list[str]) -> str:
    """What was tried, what it showed, and what was done."""
    found, action = decide(evidence)
    took = f"{seconds:.2g} s" if seconds < 10 else f"{seconds:,.0f} s"
    if found == Verdict.PERSISTENT:
        place = place or "the evidence points to no single rank"
        text = f"{_why_persistent(evidence)}, so the fault is persistent: {place}."
    elif found == Verdict.CORRUPT_STATE:
        text = _rollback(outcome, took) if action == Action.ROLLBACK else _why_unrestorable(outcome)
    elif found == Verdict.TRANSIENT and evidence.is_proof:
        text = f"It came out right when it ran again, so the fault was transient. Repaired in {took}."
    elif found == Verdict.TRANSIENT:
        text = f"A replay differed, so the fault was transient. Repaired in {took}."
    else:
        return _reproducible(evidence, outcome, action)
    if outcome and outcome.unexplained is not None and action == Action.ROLLBACK and not outcome.replicas_disagreed:
        text += " That step showed no damage: either its fault was small, or it reads state that is not rewound."
    elif not unregistered and (evidence.no_two_agree or evidence.two_results_repeat or evidence.rerun_is_faulty):
        text += " A step that reads state which is not rewound, such as a global, looks the same."
    return text + _suspected(unregistered)


def unrepeated(step: int, unregistered: list[str]) -> str:
    return (
        f"running step {step} again gave other bits, but no better result, so the run goes on unchanged. Either a "
        f"small fault struck there, or that step reads state which is not rewound.{_suspected(unregistered)}"
    )


def _suspected(unregistered: list[str]) -> str:
    if not unregistered:
        return ""
    return f" The cause may be {listed(unregistered)}, which is not rewound: see DualRecovery(track=[...])."


def _why_persistent(evidence: Evidence) -> str:
    if evidence.no_two_agree:
        return f"No two of {MOST_ATTEMPTS} attempts agree"
    if evidence.two_results_repeat:
        return "Replays give two different results, each more than once"
    if evidence.rerun_is_faulty:
        return "Steps that were healthy now come out wrong too"
    if evidence.others_disagree:
        return "Other ranks get another result from the same batch"
    if evidence.product_stays_wrong:
        return "It does so in a replay too"
    if evidence.operator_stays_wrong:
        return "More executions did not give the right result either"
    if evidence.link_is_wrong:
        return (
            "No sum of the ranks' own gradients gives that, yet the communication between them does so in a replay too"
        )
    if evidence.strikes:
        return f"That makes {counted(evidence.strikes, 'fault')} on one device, more than `max_strikes`"
    return (
        "It needs a third rollback in a row (if the recipe itself changes it, pass FaultDetector(self_updating=[...]))"
    )


def _why_unrestorable(outcome: Outcome | None) -> str:
    if outcome and outcome.spoilt_edits:
        return f"Your code has edited {listed(outcome.spoilt_edits)} since, which a rollback cannot repeat."
    return "No intact snapshot is left to restore."


def _rollback(outcome: Outcome | None, took: str) -> str:
    assert outcome is not None and outcome.start is not None
    wrong = outcome.wrong_since
    finding = "" if wrong is None else f"Running step {wrong} again gave another result. "
    return (
        f"{finding}The state was corrupt: restored step {outcome.start.step} and ran "
        f"{counted(outcome.steps, 'step')} again. Repaired in {took}."
    )


def _reproducible(evidence: Evidence, outcome: Outcome | None, action: Action) -> str:
    if outcome is not None or not evidence.state_is_finite:
        result = "the same" if outcome is None or outcome.unexplained is None else "no better"
        tried = f"Running {counted(outcome.steps, 'step')} again gave {result} result, so the" if outcome else "The"
        ending = "Training goes on." if action == Action.CONTINUE else "Training cannot go on."
        advice = "check the learning rate and the batches"
        return f"{tried} likely cause is the recipe or its data, not the hardware: {advice}. {ending}"
    text = "A replay gave the same result, so the cause is the data or the recipe."
    endings = {Action.CONTINUE: "Nothing was changed.", Action.SKIP: "The update was skipped."}
    return f"{text} {endings.get(action, 'Check the labels and the learning rate.')}"
