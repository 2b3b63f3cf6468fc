"""What `llmft check` prints: coverage, cost, the detection bound and the drill."""

import math
import textwrap
from collections import Counter
from statistics import median
from typing import Any

from lightning_llmft.detection_bound import FIRING_RATE, checks_to_find, least_rate_found, steps_to_find
from lightning_llmft.run_notes import WARM_UP_STEPS
from lightning_llmft.text import byte_size, counted, duration, listed, printable
from lightning_llmft.unedited.check import Trial

_WIDTH, _LABELS = 110, 16
Rows = list[tuple[str, str]]


class Findings:
    """Attributes:
    failures: Why protection cannot be relied on for this job here.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self._bare, self._protected = trial, trial.bare, trial.protected
        self._settings, self._events = trial.protected["settings"], trial.protected["events"]
        self._recovers = self._latest("start")["recovery"]
        self.failures: list[str] = []
        # The step before the drill ends with a read of all weights.
        timed = slice(WARM_UP_STEPS, trial.plan.drill_step)
        self._steps = self._protected["steps"][timed]
        self._bare_times = [step["seconds"] for step in self._bare["steps"][timed]]
        plain = [step for step in self._steps if not (step["snapshots"] or step["replays"] or step["checked"])]
        self._plain = plain or self._steps
        self._step = median(step["seconds"] for step in self._plain)
        budget = self._settings["budget"]
        self._interval = max(1, math.ceil(max(self._extra("checked") / self._step, 0.5) / budget)) if budget else 0
        self._sections = {
            "What each check covers": self._covered(),
            "What none covers": self._gaps(),
            "Cost": self._time() + self._memory(),
            "Detection bound": self._bound(),
            "Drill": self._drill(),
            "Your files": self._files(),
        }
        self._note_real_faults()

    def __str__(self) -> str:
        found = self._protected
        lines = [f"{len(found['steps'])} steps on {counted(found['ranks'], 'rank')} of {found['platform']['model']}"]
        for title, rows in self._sections.items():
            lines += ["", title]
            for label, text in rows:
                first = (
                    f"  {label}".ljust(_LABELS)
                    if label.strip("-")
                    else f"  {label} ".rstrip().ljust(2 + 2 * len(label))
                )
                options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
                lines += textwrap.wrap(
                    printable(text), _WIDTH, initial_indent=first, subsequent_indent=" " * len(first), **options
                )
        verdict = "Protection works on this job." if self._recovers else "Detection works on this job; recovery is off."
        return "\n".join([*lines, "", printable(f"FAILED: {' '.join(self.failures)}") if self.failures else verdict])

    def _all(self, event: str) -> list[dict[str, Any]]:
        return [one for one in self._events if one["event"] == event]

    def _latest(self, event: str) -> dict[str, Any]:
        return self._all(event)[-1]

    def _covered(self) -> Rows:
        rows = {one["check"]: one["covers"] for one in self._latest("coverage")["checks"]}
        if "Operators" in rows and (census := self._bare.get("operators")):
            total = census["checked"] + sum(census["others"].values())
            rows["Operators"] += f" That is {census['checked']:,} of the {total:,} calls in a step's passes."
        return list(rows.items())

    def _gaps(self) -> Rows:
        gaps = list(self._latest("coverage")["gaps"])
        if self._latest("start")["bound"] and "operators" not in self._bare:
            gaps.insert(-1, "The operators could not be counted, so those that no check runs twice are not listed.")
        elif self._latest("start")["bound"] and (others := Counter(self._bare["operators"]["others"])):
            names = listed((f"{name} ({count:,})" for name, count in others.most_common()), 8)
            gaps.insert(-1, f"Small faults in these operators, which no check runs twice: {names}.")
        return [("-", gap) for gap in gaps]

    def _extra(self, kind: str) -> float:
        """What such a step takes beyond a plain one."""
        found = [step["seconds"] for step in self._steps if step[kind]]
        return max(median(found) - self._step, 0.0) if found else 0.0

    def _time(self) -> Rows:
        bare, settings = median(self._bare_times), self._settings
        inside, rare = median(step["inside"] for step in self._plain), {}
        if self._interval:
            rare[f"a checked step adds {_time(self._extra('checked'))}, once in {self._interval:,}"] = (
                self._extra("checked") / self._interval
            )
        if self._recovers:
            every, replays = settings["snapshot_every"], settings["false_alarm_rate"]
            replays += 1 / (settings["audit_every"] or math.inf)
            rare[f"a snapshot adds {_time(self._extra('snapshots'))}, once in {every:,}"] = (
                self._extra("snapshots") / every
            )
            rare[f"about one step in {1 / replays:,.0f} is replayed"] = replays * bare
        spread = f"{_time(min(self._bare_times))} to {_time(max(self._bare_times))}"
        rows = [
            (
                "A step",
                f"{_time(self._step)} protected, {_time(bare)} bare: {self._step / bare - 1:+.1%}. These are medians "
                f"from two runs, and bare steps took {spread}. The checks, with their wait for the device, took "
                f"{_time(inside)}.",
            )
        ]
        total = (self._step + sum(rare.values())) / bare - 1
        return rows + [("A long run", f"{total:+.1%}, since {'; '.join(rare)}.")] * bool(rare)

    def _memory(self) -> Rows:
        (bare, _), (plain, most) = self._bare["peaks"], self._protected["peaks"]
        rows = []
        if bare["device"]:
            more = (_more(one["device"] - bare["device"]) for one in (plain, most))
            text = "{} at the peak, which is {} bare; {} with a checked step and a repair."
            rows.append(("GPU memory", text.format(next(more), byte_size(bare["device"]), next(more))))
        each = " on the fullest rank" * (self._protected["ranks"] > 1)
        text = f"{_more(plain['host'] - bare['host'])}{each}, on top of {byte_size(bare['host'])} bare."
        if self._recovers:
            text += f" Snapshots need {byte_size(self._latest('start')['snapshot_bytes'])}."
        return [*rows, ("Host memory", text)]

    def _bound(self) -> Rows:
        if not self._latest("start")["bound"]:
            return [("", "There is none for small faults, since no operators are checked.")]
        steps, planned = steps_to_find(self._interval), self._bare["planned"]
        text = (
            f"A device that errs mildly in {FIRING_RATE:.0%} of steps is found within {steps:,} steps, or "
            f"{duration(steps * self._step)} (95% confidence)."
        )
        if planned and planned < steps:
            rate = least_rate_found(checks := 1 + int(planned) // self._interval)
            finds = f"a device that errs in {rate:.0%} of steps" if rate < 1 else "no device with that confidence"
            text += f" This job has {int(planned):,} steps and {counted(checks, 'check')}, which finds {finds}."
            if (interval := planned // checks_to_find()) >= 1:
                budget = self._settings["budget"] * self._interval / interval
                text += f" For {FIRING_RATE:.0%} it needs `--budget {budget:.2g}`, which adds {budget:.0%} to its time."
            text += " `llmft screen` tests a device before the run."
        return [("", text)]

    def _drill(self) -> Rows:
        if not (flips := self._all("flip")):
            self.failures.append("The drill's fault did not strike.")
            return [("Injected", "Nothing.")]
        flip = flips[0]
        what = f"Bit {flip['bit']} of {flip['target']}, at step {flip['step']}: {_value(flip['old'])} became "
        rows = [("Injected", f"{what}{_value(flip['new'])}.")]
        since = self._events[self._events.index(flip) :]
        if not (alarms := [one for one in since if one["event"] == "alarm" and one["kind"] == "checksum"]):
            self.failures.append("The drill's fault was not found.")
            return rows
        rows.append(("Found", f"At step {alarms[0]['step']}: {alarms[0]['reason']}."))
        if not self._recovers:
            return [*rows, ("Repaired", "No, since recovery is off.")]
        if not (repairs := [one for one in since if one["event"] == "incident" and one["action"] == "rollback"]):
            self.failures.append("The drill's fault was not repaired.")
            return rows
        return [*rows, ("Repaired", f"By a rollback, in {_time(repairs[0]['seconds'])}. {self._exactness()}")]

    def _exactness(self) -> str:
        (bare_before, bare_after), (before, after) = self._bare["digests"], self._protected["digests"]
        if bare_before == bare_after:
            return "The bare run's weights did not change in these steps, so the two runs were not compared."
        if before != bare_before:
            return (
                "The two runs had other bits before the drill too, as they do without a seed or with noisy kernels, "
                "so they were not compared."
            )
        if after != bare_after:
            self.failures.append("After the repair, the weights differ from the bare run's.")
        return f"The run {'ended' if after == bare_after else 'did NOT end'} with the bare run's bits."

    def _note_real_faults(self) -> None:
        flips = self._all("flip")
        before = self._events[: self._events.index(flips[0])] if flips else self._events
        for one in before:
            if one["event"] == "incident" and one["verdict"] != "reproducible":
                self.failures.append(f"A fault that was no drill: {one['message']}")
            elif one["event"] == "alarm" and one["kind"] == "operator" and not self._recovers:
                self.failures.append(f"A fault that was no drill: {one['reason']}.")
        # The drill explains a wrong checksum, but no operator with two results.
        later = (one for one in self._events[len(before) :] if one["event"] == "alarm" and one["kind"] == "operator")
        self.failures += [f"A fault that was no drill: {one['reason']}." for one in later if self._recovers]
        self.failures += [one["cause"] for one in self._all("recovery_off")]

    def _files(self) -> Rows:
        rows = [("", "The trainer's checkpoints, logs and trackers were off, and the job was ended early.")]
        if self._trial.spared:
            rows.append(("Kept", f"Its own code would have changed {listed(map(str, self._trial.spared), 5)}."))
        if self._trial.removed:
            rows.append(("Removed", f"While it trained, its own code made {listed(map(str, self._trial.removed), 5)}."))
        if self._trial.written:
            rows.append(("New", f"Its own code has made {listed(map(str, self._trial.written), 5)}."))
        return rows


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def _more(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{byte_size(abs(size))}"


def _value(number: float | str) -> str:
    return f"{float(number):.3g}"
