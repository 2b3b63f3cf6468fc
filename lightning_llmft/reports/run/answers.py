"""The two answers that the page opens with: can the model be trusted, and which device should go."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import accumulate
from math import isfinite
from typing import NamedTuple

from lightning_llmft.records import PROOFS_TO_EXCLUDE, Action, Verdict
from lightning_llmft.reports.run.devices import Device, faults_of
from lightning_llmft.reports.run.history import History, Part
from lightning_llmft.reports.run.launches import Happening, Launch
from lightning_llmft.text import counted, listed

_MOST_REASONS, _MOST_NAMED, _MOST_WATCHED = 12, 4, 2


class Concern(IntEnum):
    NONE = 0
    DOUBT = 1
    GRAVE = 2


class Reason(NamedTuple):
    concern: Concern
    text: str


class Answer(NamedTuple):
    concern: Concern
    headline: str
    summary: str
    reasons: list[Reason]


def trust(history: History, now: float) -> Answer:
    newest = history.newest
    reasons = [reason for part in history.lineage for reason in _about_part(part)]
    reasons += [*_about_end(newest), *_about_bad_devices(history), *_about_logs(history)]
    reasons = sorted(dict.fromkeys(reasons), key=lambda reason: -reason.concern)
    if len(reasons) > _MOST_REASONS:
        rest = reasons[_MOST_REASONS:]
        reasons[_MOST_REASONS:] = [Reason(rest[0].concern, f"And {len(rest):,} more: see the incidents and launches.")]
    concern = max((reason.concern for reason in reasons), default=Concern.NONE)
    if concern == Concern.GRAVE:
        return Answer(concern, "No", reasons[0].text, reasons[1:])
    summary = _faults_in_short(history)
    if newest.stop:
        headline = f"Only the checkpoint from before step {newest.stop.step:,}"
        headline += ", with reservations" * (concern == Concern.DOUBT)
        return Answer(Concern.DOUBT, headline, f"The run was stopped. Resume from {newest.stop.checkpoint}.", reasons)
    if newest.last_step == history.first_step:
        return Answer(Concern.DOUBT, "Too early to say", "The log holds no finished step.", reasons)
    has_finished = newest.has_ended and not newest.error
    reach = "" if has_finished else " so far" if newest.is_live(now) else f" up to step {newest.last_step:,}"
    return Answer(concern, f"Yes{reach}" + ", with reservations" * (concern == Concern.DOUBT), summary, reasons)


def _faults_in_short(history: History) -> str:
    kept = [(part.launch, fault) for part in history.lineage for fault in part.kept(faults_of(part.launch))]
    if not kept:
        return "No check found a fault in the steps that made this model."
    repaired = sum(fault.is_repaired for _, fault in kept)
    drills = sum(launch.is_drill for launch, _ in kept)
    where = "" if not drills else " in a drill" if drills == len(kept) else f", {drills:,} of them in a drill"
    outcome = f"{repaired:,} repaired" if repaired < len(kept) else "repaired" if repaired == 1 else "all repaired"
    return f"{counted(len(kept), 'fault')} found{where}, and {outcome}."


def _steps(steps: Iterable[int]) -> str:
    unique = sorted(set(steps))
    return f"step{'s' * (len(unique) > 1)} {listed((f'{step:,}' for step in unique), 4, '; ')}"


def _at(happenings: list[Happening]) -> str:
    return _steps(one.step for one in happenings)


def _about_part(part: Part) -> Iterator[Reason]:
    launch, alarms, incidents = part.launch, part.kept(part.launch.alarms), part.kept(part.launch.incidents)
    drill = " This was a drill, but an injected fault does real damage." * launch.is_drill
    unrepaired = [one for one in alarms if one.is_fault and not launch.is_recovering_at(one.step)]
    if launch.recovery_off:
        unrepaired += [one for one in incidents if one.action == Action.STOP]
    if unrepaired:
        why = "recovery had given up" if launch.recovers else "the run had no DualRecovery"
        first = min(one.step for one in unrepaired + alarms)
        yield Reason(
            Concern.GRAVE,
            f"{counted(len(unrepaired), 'fault')} went unrepaired, at {_at(unrepaired)}, because {why}. "
            f"Go back to a checkpoint from before step {first:,}.{drill}",
        )
    if doubtful := [one for one in alarms if not one.is_fault or launch.is_recovering_at(one.step)]:
        why = "No replay settled that" if launch.recovers else "Without DualRecovery nothing ran again"
        yield Reason(
            Concern.DOUBT,
            f"{counted(len(doubtful), 'severe alarm')} got no verdict, at {_at(doubtful)}. {why}, so the cause may be "
            f"the hardware, the data or the recipe. The first: {doubtful[0].text}.",
        )
    if (off := launch.recovery_off) and off.step < part.until:
        yield Reason(Concern.DOUBT, f"Recovery was turned off at step {off.step:,}, and only detection went on.")
    if skipped := [one for one in incidents if one.action == Action.SKIP]:
        text = f"The update of {_at(skipped)} was skipped: it was not finite in any attempt. Look at the data there."
        yield Reason(Concern.NONE, text)
    if unseen := _unanswered_flips(part):
        yield Reason(
            Concern.DOUBT,
            f"The drill also struck in {_steps(unseen)}, where nothing was found. Unless those flips were lost in "
            "round-off or hit a result that was thrown away, they are in the weights.",
        )
    yield from _about_warnings(part)


def _unanswered_flips(part: Part) -> list[int]:
    launch = part.launch
    found = launch.outvoted | {alarm.step for alarm in launch.alarms}
    spans = sorted(one.redone for one in launch.incidents if one.is_fault) if launch.flipped else []
    starts, ends = [first for first, _ in spans], [-1, *accumulate((last for _, last in spans), max)]
    steps = (step for step in launch.flipped if step < part.until and step not in found)
    return [step for step in steps if ends[bisect_right(starts, step)] < step]


def _about_warnings(part: Part) -> Iterator[Reason]:
    launch, told = part.launch, Counter[str]()
    for event, step, text in launch.warnings:
        told[event] += 1
        if told[event] <= _MOST_NAMED and (event == "checkpoint_wrong" or step < part.until):
            concern = Concern.DOUBT if event in ("unrepeated", "nothing_learnt") else Concern.NONE
            yield Reason(
                concern, f"Do not use this checkpoint: {text}" if event == "checkpoint_wrong" else sentence(text)
            )
    if (more := told["checkpoint_wrong"] - _MOST_NAMED) > 0:
        yield Reason(Concern.NONE, f"{counted(more, 'more checkpoint')} proved wrong. Each has a file *.llmft-wrong.")
    rollbacks = (one for one in part.kept(launch.incidents) if one.action == Action.ROLLBACK)
    if told["checkpoint_wrong"] and (spoilt := [one for one in rollbacks if part.until < one.redone[1]]):
        yield Reason(
            Concern.DOUBT,
            f"The run was resumed at step {part.until:,}. A checkpoint saved there holds the fault of {_at(spoilt)}, "
            "which was repaired only later.",
        )


def sentence(text: str) -> str:
    """Messages begin in lower case, and some with a name, which must stay as it is."""
    return text[0].upper() + text[1:] if text.startswith(("step", "the ", "on ", "probing ", "code ")) else text


def _about_end(newest: Launch) -> Iterator[Reason]:
    if newest.stop and not newest.stop.checkpoint:
        text = "The run was stopped, and no good state could be saved. Resume from an earlier checkpoint."
        yield Reason(Concern.GRAVE, text)
    if newest.stop:
        yield Reason(Concern.NONE, sentence(newest.stop.cause))
    elif newest.losses and not isfinite(newest.losses[-1]) and not newest.undone[-1]:
        yield Reason(Concern.GRAVE, f"The last loss, at step {newest.loss_steps[-1]:,}, is not finite.")


def _about_bad_devices(history: History) -> Iterator[Reason]:
    """The look-back after a fault reaches only to the older snapshot."""
    launches = [part.launch for part in history.lineage]
    if all(launch.checked >= launch.steps > 0 for launch in launches):
        return
    by_place: dict[tuple[object, bool], list[Happening]] = {}
    for launch in launches:
        # What a drill left unseen is known from its flips.
        for fault in faults_of(launch) if not launch.flipped else ():
            by_place.setdefault((fault.place, launch.is_drill), []).append(fault)
    often = [
        faults
        for faults in by_place.values()
        if len(faults) >= PROOFS_TO_EXCLUDE or any(fault.verdict == Verdict.PERSISTENT for fault in faults)
    ]
    if often := sorted(often, key=len, reverse=True):
        places = listed((str(faults[0].place or "a device that was not identified") for faults in often), 1, "; ")
        yield Reason(
            Concern.DOUBT,
            f"Hardware that errs repeatedly has probably also erred unseen: {places}. The first fault was found at "
            f"step {min(fault.step for faults in often for fault in faults):,}. Small faults from before the older "
            "snapshot at that time, or from steps that were not checked, stay in the weights.",
        )


def _about_logs(history: History) -> Iterator[Reason]:
    first = history.lineage[0].launch
    if not first.has_start:
        yield Reason(Concern.DOUBT, f"The beginning of the log is missing: it starts at step {first.first_step:,}.")
    elif first.first_step:
        yield Reason(
            Concern.DOUBT,
            f"The run was resumed at step {first.first_step:,}, and the steps before are in no log here. If they were "
            "protected, report on the folder that holds all of its restarts.",
        )
    for launch, _ in history.lineage[1:]:
        if launch.watched == 0:
            yield Reason(
                Concern.DOUBT,
                f"The checkpoint of step {launch.first_step:,}, from which the run was resumed, was saved without "
                "protection. Some steps before it were not watched.",
            )
    used = {part.launch.log for part in history.lineage}
    for log in history.logs:
        if log.damaged and log.path in used:
            lines = f"{counted(log.damaged, 'line')} of {history.relative(log.path)}"
            yield Reason(Concern.DOUBT, f"{lines} could not be read, and may have held incidents.")


def limits(history: History) -> str:
    """What even a clean record does not rule out."""
    launches = [part.launch for part in history.lineage]
    steps, bounds = history.newest.last_step - history.first_step, [launch.bound for launch in launches]
    if all(launch.checked >= launch.steps > 0 for launch in launches):
        return "Every step had its operators checked."
    if None in bounds:
        who = "Release 0.2.0 checked no operators" if any(one.is_legacy for one in launches) else ""
        return f"{who or 'Not every launch sampled operators'}, so a device that errs only mildly may have gone unseen."
    bound = max(filter(None, bounds), default=0)
    rule = f"A device that errs mildly in 1% of steps is found within {bound:,} steps, with 95% confidence."
    if steps < bound:
        return f"{rule} This run has {steps:,}, too few to rule one out."
    return f"{rule} One that errs more rarely, or began late, may have gone unseen."


def hardware(history: History, devices: list[Device]) -> Answer:
    real, reasons = [device for device in devices if not device.is_drill], []
    leaving, watched = [one for one in real if one.should_go], [one for one in real if not one.should_go]
    for device in leaving[1:_MOST_NAMED]:
        reasons.append(Reason(Concern.GRAVE, f"Also {device}: {device.tally}."))
    for device in watched[:_MOST_WATCHED]:
        reasons.append(Reason(Concern.DOUBT, f"Watch {device}: {device.tally}."))
    if more := len(leaving[_MOST_NAMED:] + watched[_MOST_WATCHED:]):
        reasons.append(Reason(Concern.DOUBT, f"{counted(more, 'more device')} had faults."))
    unplaced = [fault for one in history.launches if not one.is_drill for fault in faults_of(one) if not fault.place]
    if unplaced:
        text = f"{counted(len(unplaced), 'fault')} pointed to no single device, at {_at(unplaced)}."
        reasons.append(Reason(Concern.DOUBT, f"{text} Run llmft screen on each node, and suspect the links too."))
    if leaving:
        worst, hosts = leaving[0], listed(dict.fromkeys(device.place.host for device in leaving), 8)
        headline = worst.place.host + ("" if worst.rank is None else f", rank {worst.rank}")
        headline += f", and {len(leaving) - 1:,} more" if leaving[1:] else ""
        summary = f"The record of {worst.place} has {worst.tally}. Keep jobs away from {hosts}."
        if worst.is_unproven:
            text = "Nothing is proven, so your own code is not ruled out. Read the incidents, and run llmft screen."
            reasons.insert(0, Reason(Concern.DOUBT, text))
        return Answer(Concern.GRAVE, headline, summary, reasons)
    if watched:
        rule = (
            f"A device goes after {PROOFS_TO_EXCLUDE} proven faults or a persistent one: one or two may be cosmic rays."
        )
        return Answer(Concern.DOUBT, "None yet", rule, reasons)
    if unplaced:
        return Answer(Concern.DOUBT, "Not known", reasons[0].text, [])
    if any(launch.is_drill for launch in history.launches) or devices:
        return Answer(
            Concern.NONE, "None", "No fault was found outside a drill, and a drill counts against no device.", []
        )
    return Answer(Concern.NONE, "None", "No device has a fault on record.", [])


def drill(history: History, devices: list[Device]) -> str:
    """What the drill would have led to, had its faults been real. Empty without one."""
    drilled = [device for device in devices if device.is_drill]
    if leaving := [device for device in drilled if device.should_go]:
        named = listed((f"{device}, after {device.tally}" for device in leaving), _MOST_NAMED, "; ")
        return f"The drill would have sent away {named}."
    if drilled:
        named = listed((f"{device}, with {device.tally}" for device in drilled), _MOST_NAMED, "; ")
        return f"The drill would have sent no device away yet. It points to {named}."
    return "The drill points to no device." if any(launch.is_drill for launch in history.launches) else ""
