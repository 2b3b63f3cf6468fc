"""The verdict, as a pure function of the evidence."""

from dataclasses import dataclass

from lightning_llmft.records import Action, Grade, Verdict

MOST_ATTEMPTS = 4
MOST_ROLLBACKS_IN_A_ROW = 2


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What checksums and re-execution found.

    Attributes:
        no_two_agree: Every attempt gave another result.
        two_results_repeat: Two different results each came out more than once, so no majority can be trusted.
        rollbacks_in_a_row: For the worst tensor, counting the one that it needs now.
        rerun_is_faulty: Steps that were healthy come out wrong when they are run again.
        others_disagree: Other ranks get another result from the same batch.
        product_stays_wrong: A matrix product misses its checksum by far, in every attempt.
        operator_stays_wrong: No majority of its executions gives the right result.
        link_is_wrong: In every attempt the reduce gave what no sum of the ranks' own gradients can.
        is_proof: A check has failed that neither the recipe nor noise can fail, and holds on a second run.
        strikes: The faults of one device, if they are more than allowed.
        state_is_wrong: A checksum is wrong, or running past steps again gave other checksums.
        state_is_restorable: An intact snapshot exists.
        one_differs: Two attempts agree and another does not.
        step_is_finite: The loss and the gradients are.
        state_is_finite: The weights and the optimizer's tensors are.
        skips_left: One more skipped step fits in the budget.
    """

    no_two_agree: bool = False
    two_results_repeat: bool = False
    rollbacks_in_a_row: int = 0
    rerun_is_faulty: bool = False
    others_disagree: bool = False
    product_stays_wrong: bool = False
    operator_stays_wrong: bool = False
    link_is_wrong: bool = False
    is_proof: bool = False
    strikes: int = 0
    state_is_wrong: bool = False
    state_is_restorable: bool = True
    one_differs: bool = False
    step_is_finite: bool = True
    state_is_finite: bool = True
    skips_left: bool = True


def _stays_wrong(evidence: Evidence) -> bool:
    return evidence.product_stays_wrong or evidence.operator_stays_wrong or evidence.link_is_wrong


def grade(evidence: Evidence) -> Grade:
    """Whole steps that differ give only suspicion, since a recipe with state out of sight looks the same."""
    if decide(evidence)[0] == Verdict.REPRODUCIBLE:
        return Grade.NONE
    # A stuck bit comes back after each rollback, but so does a write by the recipe.
    if evidence.rollbacks_in_a_row > MOST_ROLLBACKS_IN_A_ROW and not evidence.others_disagree:
        return Grade.SUSPICION
    return Grade.PROOF if evidence.is_proof or evidence.others_disagree or _stays_wrong(evidence) else Grade.SUSPICION


def decide(evidence: Evidence) -> tuple[Verdict, Action]:
    """The first row that fits applies."""
    stuck = (
        evidence.rerun_is_faulty or evidence.others_disagree or evidence.rollbacks_in_a_row > MOST_ROLLBACKS_IN_A_ROW
    )
    if evidence.no_two_agree or evidence.two_results_repeat or stuck or _stays_wrong(evidence) or evidence.strikes:
        return Verdict.PERSISTENT, Action.STOP
    if evidence.state_is_wrong:
        return Verdict.CORRUPT_STATE, Action.ROLLBACK if evidence.state_is_restorable else Action.STOP
    if evidence.one_differs:
        return Verdict.TRANSIENT, Action.REPLAY
    if not evidence.state_is_finite:
        return Verdict.REPRODUCIBLE, Action.STOP
    if evidence.step_is_finite:
        return Verdict.REPRODUCIBLE, Action.CONTINUE
    return Verdict.REPRODUCIBLE, Action.SKIP if evidence.skips_left else Action.STOP
