import logging
import os
from unittest import mock

import pytest
import torch

# Tests run in two workers, and these models are too small for more threads.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning's launcher sets LOCAL_RANK, and a job that inherits it waits for ranks that nobody starts."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _quiet_lightning(caplog):
    caplog.set_level(logging.WARNING, logger="lightning.pytorch.utilities.rank_zero")
