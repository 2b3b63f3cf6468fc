import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # Trainer(deterministic=True) sets both for the whole process.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield
    torch.use_deterministic_algorithms(False)
