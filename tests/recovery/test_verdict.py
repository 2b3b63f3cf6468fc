import pytest

from lightning_llmft.recovery.verdict import Evidence, decide


@pytest.mark.parametrize(
    ("evidence", "verdict", "action"),
    [
        ({"no_two_agree": True}, "persistent", "stop"),
        ({"two_results_repeat": True, "one_differs": True}, "persistent", "stop"),
        ({"no_two_agree": True, "state_is_wrong": True, "one_differs": True}, "persistent", "stop"),
        ({"state_is_wrong": True, "rollbacks_in_a_row": 3}, "persistent", "stop"),
        ({"state_is_wrong": True, "rerun_is_faulty": True}, "persistent", "stop"),
        ({"state_is_wrong": True, "rollbacks_in_a_row": 2}, "corrupt_state", "rollback"),
        ({"state_is_wrong": True, "one_differs": True, "state_is_finite": False}, "corrupt_state", "rollback"),
        ({"state_is_wrong": True, "state_is_restorable": False}, "corrupt_state", "stop"),
        ({"one_differs": True}, "transient", "replay"),
        ({"one_differs": True, "step_is_finite": False, "skips_left": False}, "transient", "replay"),
        ({}, "reproducible", "continue"),
        ({"skips_left": False}, "reproducible", "continue"),
        ({"step_is_finite": False}, "reproducible", "skip"),
        ({"step_is_finite": False, "skips_left": False}, "reproducible", "stop"),
        ({"state_is_finite": False}, "reproducible", "stop"),
    ],
)
def test_the_first_row_that_fits_applies(evidence, verdict, action):
    assert decide(Evidence(**evidence)) == (verdict, action)
