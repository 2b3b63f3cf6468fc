import datasets
import pytest


@pytest.fixture(autouse=True)
def _local_data_sets(tmp_path, monkeypatch):
    """Keeps the datasets library off the network and out of the user's cache."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
