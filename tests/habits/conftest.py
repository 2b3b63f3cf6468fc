from pathlib import Path

import pytest


@pytest.fixture
def logs_in_one_folder():
    """transformers writes to its output folder."""
    Path("out").symlink_to(".")
