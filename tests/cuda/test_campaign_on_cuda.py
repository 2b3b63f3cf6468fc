import pytest

pytest.importorskip("pydantic")

from lightning_llmft import campaign
from tests.campaign.recipes import plan, rows


def test_a_campaign_forks_exactly_and_repeats():
    precisions = ["32-true", "bf16-mixed", "16-mixed"]
    campaign.run(plan(devices=["cuda:0"], full_trials=12, faults={"precisions": precisions}), "out", workers=2)
    results = rows("out")
    full = [row for row in results if row["trial"] == "full"]
    assert not [row for row in results if "error" in row or "protected_error" in row]
    assert all(row["forked_exactly"] for row in full)
    assert any(row["outcome"] != "masked" and row["protected_identical"] for row in full)
    assert campaign.rerun("out", results[-1]["id"]) == results[-1]
