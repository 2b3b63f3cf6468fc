from pathlib import Path

import pytest
import torch

from lightning_llmft.campaign.lab import Lab
from lightning_llmft.campaign.plan_checks import checked_plan


@pytest.fixture
def make_lab(tmp_path):
    """A worker's lab in this process, which spares a test the seconds that a worker takes to start."""
    yield lambda plan: Lab(checked_plan(plan), "cpu", Path(tmp_path))
    torch.use_deterministic_algorithms(False)
