import math
import warnings

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector
from tests.reports.runs import train
from tests.support import gradient_fault, weight_fault


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder with one real run of each kind. Tests change only copies of it."""
    folder = tmp_path_factory.mktemp("runs")
    mild = {"site": "operator", "operator": "product", "shape": "run", "corruption": lambda values, _: values * 1.25}
    callbacks = {
        "clean": [DualRecovery()],
        "repaired": [FaultInjector([gradient_fault(4), weight_fault(7)]), DualRecovery(snapshot_every=5, probation=0)],
        "detected": [FaultInjector([weight_fault(7)]), FaultDetector()],
        "unseen": [FaultInjector([gradient_fault(4, bits=12)]), FaultDetector(budget=0), DualRecovery()],
        "stuck": [FaultInjector([weight_fault(7, kind="permanent", bits="sign")]), DualRecovery(snapshot_every=5)],
        "given up": [
            FaultInjector([weight_fault(7, kind="permanent", bits="sign")]),
            DualRecovery(on_unrecoverable="warn"),
        ],
        "bad device": [
            FaultInjector([Fault(step=step, **mild) for step in (2, 3, 4)]),
            FaultDetector(budget=math.inf),
            DualRecovery(probation=0),
        ],
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*detection alone")
        for name, chosen in callbacks.items():
            logger = name == "repaired" and CSVLogger(folder / name, "", "")
            train(folder / name, chosen, 5 if name == "bad device" else 10, logger=logger)
    return folder
