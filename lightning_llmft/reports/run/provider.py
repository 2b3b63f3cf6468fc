"""A plain text about a device for whoever rents it out. It names no tensor, shape, loss or folder."""

import re
import textwrap
from pathlib import PurePath

from lightning_llmft.records import Grade, Verdict
from lightning_llmft.reports.run.devices import Device
from lightning_llmft.reports.run.launches import Happening
from lightning_llmft.reports.run.records import utc

MOST_FAULTS, MOST_FILES = 10, 5
_PLATFORM = {
    "model": "Model",
    "driver": "Driver",
    "cuda": "CUDA",
    "torch": "PyTorch",
    "python": "Python",
    "lightning_llmft": "lightning-llmft",
}
# By the kind of alarm. The messages themselves name the model's tensors.
_SEEN = {
    "operator": "an operator gave two results on the same inputs",
    "checksum": "stored values changed, or came to differ from their replicas, outside an update",
    "recompute": "two forward passes on the same inputs differed",
    "update": "the optimizer wrote values that do not follow from its inputs",
    "matmul": "a matrix product missed its checksum",
}
_OPERATOR = re.compile(
    r"the operator (?:aten\W+)?(\w+)\S* \(.*?(with [\d,]+ elements? off (?:by up to \d+%|beyond round-off))"
)


def letter(device: Device) -> str:
    lines = ["DRILL: these faults were injected on purpose. Do not send this.", ""] * device.is_drill
    lines += [f"Subject: Silent data corruption on {device.place}", ""]
    request = "take it out of service and replace it" if device.should_go and not device.is_unproven else "test it"
    lines += _paragraph(
        f"During training, this device computed or stored wrong values without reporting an error: {device.tally}. "
        f"Please {request}."
    )
    facts = {"Host": device.place.host, "Device": device.place.device.replace("|", " or ")}
    facts |= {label: device.platform[key] for key, label in _PLATFORM.items() if key in device.platform}
    lines += [f"{label + ':':<17}{value}" for label, value in facts.items()]
    shown = (
        device.faults if len(device.faults) <= MOST_FAULTS else [device.faults[0], *device.faults[1 - MOST_FAULTS :]]
    )
    lines += ["", "Faults:" if shown is device.faults else f"The first fault, and the last {MOST_FAULTS - 1}:"]
    lines += [*map(_described, shown), ""]
    if device.graded(Grade.PROOF):
        lines += _paragraph("Proven: a check failed that neither the training code nor round-off can fail.")
    if device.graded(Grade.PROOF) < len(device.faults):
        lines += _paragraph("Suspected or ungraded: the result was wrong, but software is not ruled out as the cause.")
    if files := device.evidence[:MOST_FILES]:
        lines += [
            "Attached, in JSON. Each lists up to 64 wrong values beside the right ones, and holds no inputs:",
            *(f"  {PurePath(one.file).name}" for one in files),
            "",
        ]
        if any(one.kind == "operator" and one.inputs for one in files):
            lines += _paragraph(
                "The failed operators' inputs are in separate files. They can reveal weights and data, so they are not "
                "attached. `llmft replay FILE` runs such an operator again on any device."
            )
    lines += _paragraph("To test the node yourself: `llmft screen --minutes 10`, from lightning-llmft.")
    return "\n".join(lines).rstrip()


def _paragraph(text: str) -> list[str]:
    return [*textwrap.wrap(text, 100), ""]


def _described(fault: Happening) -> str:
    seen = _SEEN.get(fault.kind, "the same work gave different results")
    if fault.kind == "operator" and (found := _OPERATOR.search(fault.text)):
        seen = f"the operator {found[1]} gave two results on the same inputs, {found[2]}"
    elif not fault.text:
        seen = "on record in the strike log"
    grade = {Grade.PROOF.value: "proven", Grade.SUSPICION.value: "suspected"}.get(fault.evidence, "ungraded")
    grade += ", persistent" * (fault.verdict == Verdict.PERSISTENT)
    return f"  {utc(fault.time) if fault.time else 'time unknown'}  {grade}: {seen}"
