"""The options of `llmft run`, and the callbacks that they stand for. Only making those imports torch."""

from dataclasses import fields
from typing import Any, NamedTuple

import lightning_llmft as llmft
from lightning_llmft.arguments import Problems, suggestion

OPTIONS_VARIABLE = "LLMFT_RUN_OPTIONS"


class Option(NamedTuple):
    """``callback`` takes it as an argument of the same name. Without one, it chooses callbacks."""

    callback: str | None
    kind: str
    purpose: str


OPTIONS = {
    "recovery": Option(None, "flag", "repair faults (the default); without it they are only reported"),
    "check_matmuls": Option(
        None, "flag", "also check the products of linear layers, convolutions and experts against checksums"
    ),
    "faults": Option(None, "fault", "a drill: inject a fault, such as site=activation,step=20,bits=30"),
    "budget": Option("FaultDetector", "number", "share of step time for running operators twice"),
    "false_alarm_rate": Option("FaultDetector", "number", "share of clean steps that may raise an alarm"),
    "model": Option("FaultDetector", "path", "a detector model of your own"),
    "stop_on_alarm": Option("FaultDetector", "flag", "with --no-recovery, stop at a severe alarm"),
    "self_updating": Option("FaultDetector", "name", "a pattern of tensors that the recipe changes within a step"),
    "event_log": Option("FaultDetector", "path", "where the event log goes; by default beside the trainer's logs"),
    "evidence": Option("FaultDetector", "word", "what a proven fault leaves: full, no_inputs or none"),
    "verbose": Option("FaultDetector", "flag", "print the set-up, the incidents and the summary (the default)"),
    "audit_every": Option("DualRecovery", "count", "also replay every Nth step without an alarm"),
    "probation": Option("DualRecovery", "count", "steps of full checking after a fault"),
    "snapshot_every": Option("DualRecovery", "count", "steps between snapshots"),
    "snapshot_dir": Option("DualRecovery", "path", "keep snapshots in this folder, not in host memory"),
    "max_host_gb": Option("DualRecovery", "number", "host memory that snapshots may take"),
    "max_skips": Option("DualRecovery", "count", "non-finite steps that may be skipped in any 100"),
    "track": Option("DualRecovery", "name", "an attribute of the model that replays must rewind"),
    "observers": Option("DualRecovery", "name", "the class name of a callback that only looks"),
    "on_unrecoverable": Option("DualRecovery", "word", "raise, or warn to go on with detection alone"),
    "max_strikes": Option("DualRecovery", "count", "faults that one device may have before the run stops"),
    "strike_log": Option("DualRecovery", "path", "the file that counts them"),
}


def callbacks_for(options: dict[str, Any]) -> list[Any]:
    def arguments(callback: str) -> dict[str, Any]:
        return {name: value for name, value in options.items() if OPTIONS[name].callback == callback}

    recovers, faults = options.get("recovery", True), options.get("faults", [])
    known = [field.name for field in fields(llmft.Fault)]
    with Problems("llmft run") as problems:
        problems.flag("recovery", recovers)
        problems.flag("check_matmuls", options.get("check_matmuls", False))
        for name in () if recovers else arguments("DualRecovery"):
            problems.require(False, f"`{name}` has no effect without `recovery`")
        problems.require(not (recovers and options.get("stop_on_alarm")), "`stop_on_alarm` needs --no-recovery")
        problems.list_of("faults", faults, dict, "mappings, such as {site: activation, step: 20}")
        for fault in () if problems.found else faults:
            problems.require("site" in fault, "each of the `faults` needs a `site`")
            for key in fault:
                problems.require(key in known, f"a fault has no `{key}`{suggestion(key, known)}")
    callbacks: list[Any] = [llmft.FaultDetector(**arguments("FaultDetector"))]
    if recovers:
        callbacks.append(llmft.DualRecovery(**arguments("DualRecovery")))
    if options.get("check_matmuls"):
        callbacks.append(llmft.MatmulChecker())
    if faults:
        callbacks.append(llmft.FaultInjector([llmft.Fault(**fault) for fault in faults]))
    return callbacks


def check(options: dict[str, Any]) -> None:
    callbacks_for(options)
