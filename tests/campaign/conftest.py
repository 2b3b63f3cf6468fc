from pathlib import Path

import pytest
import torch

from lightning_llmft.campaign.plan_checks import checked_plan
from lightning_llmft.campaign.trial_runner import TrialRunner


@pytest.fixture
def make_runner(tmp_path):
    """A worker's trial runner in this process, which spares a test the seconds that a worker takes to start."""
    yield lambda plan: TrialRunner(checked_plan(plan), "cpu", Path(tmp_path))
    torch.use_deterministic_algorithms(False)
