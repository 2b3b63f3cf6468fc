import pytest

from lightning_llmft.abft import cpu


@pytest.fixture(params=["compiled", "eager"])
def backend(request, monkeypatch):
    """The eager checks serve a CPU without a compiler, and a GPU without Triton."""
    if request.param == "eager":
        monkeypatch.setattr(cpu, "library", lambda: None)
    return request.param
