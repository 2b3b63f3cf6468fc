import pytest

from lightning_llmft.abft import cpu


@pytest.fixture(params=["compiled", "eager"])
def backend(request, monkeypatch):
    """A GPU runs the eager checks, as does a CPU without a compiler."""
    if request.param == "eager":
        monkeypatch.setattr(cpu, "library", lambda: None)
    return request.param
