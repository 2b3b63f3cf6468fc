"""What is known about each device and the node, and the verdicts that follow. Only a proof makes one bad."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_llmft.text import counted

Verdict = Literal["good", "bad", "unknown"]
EXIT_CODES: dict[Verdict, int] = {"good": 0, "bad": 1, "unknown": 2}
# In each format. Fewer would miss more than 5% of the devices that err in 1 of 1,000.
LEAST_EXECUTIONS = 3000


def caught_one_in(executions: int) -> int:
    """A device that errs in one of so many executions errs in these at least once, with 95% confidence."""
    return math.floor(1 / (1 - 0.05 ** (1 / executions))) if executions else 0


@dataclass
class Device:
    """Attributes:
    executions: By format, then by family of operators.
    check: The one that gave the proof: ``repeat``, ``identity`` or ``peers``.
    trouble: Why the test did not come to its end.
    doubt: What was seen that is neither proof nor healthy.
    """

    name: str
    model: str = "CPU"
    uuid: str | None = None
    executions: dict[str, Counter[str]] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)
    identities: int = 0
    compared_rounds: int = 0
    proof: str | None = None
    check: str | None = None
    evidence: str | None = None
    evidence_failure: str | None = None
    trouble: str | None = None
    doubt: str | None = None
    is_done: bool = False

    def hear(self, message: dict[str, Any]) -> None:
        match message["kind"]:
            case "formats":
                self.executions, self.lacking = {name: Counter() for name in message["names"]}, message["lacking"]
            case "round":
                self.executions[message["format"]].update(message["executions"])
                self.identities += message["identities"]
            case "proof":
                self.proof, self.check = message["text"], message["check"]
            case "evidence":
                self.evidence, self.evidence_failure = message.get("path"), message.get("failure")
            case "doubt":
                self.doubt = self.doubt or message["text"]
            case "trouble":
                self.trouble = message["text"]
            case "done":
                self.is_done = True

    @property
    def least_executions(self) -> int:
        return min((one.total() for one in self.executions.values()), default=0)

    @property
    def reason(self) -> str | None:
        """Why it is not good."""
        if found := self.proof or self.trouble or self.doubt:
            return found
        if not self.is_done:
            return "its test did not end"
        if self.least_executions < LEAST_EXECUTIONS:
            return (
                f"it did too little in the time ({self.least_executions:,} of {LEAST_EXECUTIONS:,} executions in a "
                "format), so it is slow or shared"
            )
        return None

    @property
    def verdict(self) -> Verdict:
        return "bad" if self.proof else "unknown" if self.reason else "good"

    @property
    def label(self) -> str:
        return f"{self.name} ({self.uuid})" if self.uuid else self.name


@dataclass
class Outcome:
    """``problems`` are the node's, such as a GPU that is missing."""

    seed: int
    drill: float | None = None
    devices: list[Device] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    torch: str | None = None
    seconds: float = 0.0

    @property
    def verdict(self) -> Verdict:
        verdicts = {one.verdict for one in self.devices}
        return "bad" if "bad" in verdicts else "good" if verdicts == {"good"} and not self.problems else "unknown"

    @property
    def summary(self) -> str:
        """One line of ASCII that starts with the verdict, for a scheduler's reason."""
        verdict = self.verdict
        named = [one for one in self.devices if one.verdict == verdict]
        if verdict == "good":
            which = "the CPU" if [one.name for one in named] == ["cpu"] else counted(len(named), "device")
            text = f"{which} passed in {self.seconds:.0f} s"
        elif verdict == "unknown" and self.problems:
            text = self.problems[0]
        else:
            others = f"; also {', '.join(one.name for one in named[1:])}" if named[1:] else ""
            text = f"{named[0].label}: {named[0].reason}{others}" if named else "no device was tested"
        line = f"{verdict}{' (DRILL, with simulated faults)' if self.drill else ''}: {text}"
        return " ".join(line.split()).encode("unicode_escape").decode()
