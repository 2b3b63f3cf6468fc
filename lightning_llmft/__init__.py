"""Keeps LLM training correct on faulty hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_llmft.errors import (
    ConfigurationError,
    DamagedCheckpoint,
    LLMFTError,
    LLMFTWarning,
    UnrecoverableFault,
    UnsupportedSetup,
)
from lightning_llmft.records import Action, Alarm, Incident, Verdict

if TYPE_CHECKING:
    from lightning_llmft.callbacks.attach import attach
    from lightning_llmft.callbacks.dual_recovery import DualRecovery
    from lightning_llmft.callbacks.fault_detector import FaultDetector
    from lightning_llmft.callbacks.fault_injector import FaultInjector
    from lightning_llmft.callbacks.feature_extractor import FeatureExtractor
    from lightning_llmft.callbacks.guard import Guard
    from lightning_llmft.callbacks.io_profiler import IOProfiler
    from lightning_llmft.callbacks.matmul_checker import MatmulChecker
    from lightning_llmft.faults.fault import Fault, Flip
    from lightning_llmft.recovery.checkpoints import latest_checkpoint

__all__ = [
    "Action",
    "Alarm",
    "ConfigurationError",
    "DamagedCheckpoint",
    "DualRecovery",
    "Fault",
    "FaultDetector",
    "FaultInjector",
    "FeatureExtractor",
    "Flip",
    "Guard",
    "IOProfiler",
    "Incident",
    "LLMFTError",
    "LLMFTWarning",
    "MatmulChecker",
    "UnrecoverableFault",
    "UnsupportedSetup",
    "Verdict",
    "attach",
    "latest_checkpoint",
]

# These import torch and Lightning, which takes seconds that `llmft --help` should not have to wait.
_HOMES = {
    "DualRecovery": "callbacks.dual_recovery",
    "Fault": "faults.fault",
    "FaultDetector": "callbacks.fault_detector",
    "FaultInjector": "callbacks.fault_injector",
    "FeatureExtractor": "callbacks.feature_extractor",
    "Flip": "faults.fault",
    "Guard": "callbacks.guard",
    "IOProfiler": "callbacks.io_profiler",
    "MatmulChecker": "callbacks.matmul_checker",
    "attach": "callbacks.attach",
    "latest_checkpoint": "recovery.checkpoints",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "abft":
            return import_module(f"{__name__}.abft")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
