"""The callbacks that a plan's ``protection`` asks for."""

import math
import os
from typing import Any

from lightning.pytorch import Callback

from lightning_llmft import DualRecovery, FaultDetector, MatmulChecker
from lightning_llmft.campaign.plan import OF_DETECTOR


def quiet_detector(*, checks_operators: bool = False, **options: Any) -> FaultDetector:
    """It checks all steps or none. Sampling follows the clock, and a trial must give the same result each time."""
    budget = math.inf if checks_operators else 0
    return FaultDetector(budget=budget, verbose=False, event_log=os.devnull, evidence="none", **options)


def protection(asked: dict[str, Any], *observers: Callback) -> list[Callback]:
    """Without recovery, the detector stops the run at a severe alarm."""
    options = dict(asked)
    recovers, checker = options.pop("recovery", True), options.pop("check_matmuls", False)
    of_detector = {name: options.pop(name) for name in OF_DETECTOR if name in options}
    of_detector |= {"checks_operators": options.pop("check_operators", False), "stop_on_alarm": not recovers}
    callbacks: list[Callback] = [quiet_detector(**of_detector), *([MatmulChecker(verbose=False)] if checker else ())]
    DualRecovery(**options)  # refuses wrong values before they are added to
    options["observers"] = [*options.get("observers", ()), *observers]
    return [*callbacks, DualRecovery(**options)] if recovers else callbacks
