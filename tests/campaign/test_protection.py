"""Faults inside products and operators, and each kind of protection against them."""

import json
import re
from pathlib import Path

import pytest

from lightning_llmft import ConfigurationError, campaign
from lightning_llmft.campaign.full_trials import full_trial, reference
from lightning_llmft.campaign.outcomes import MEANINGS, NO_OUTCOME, OUTCOMES, Band, Course
from lightning_llmft.campaign.plan_checks import checked_plan, unused_keys
from lightning_llmft.campaign.summary import Tally, _protection_findings
from lightning_llmft.campaign.survey import survey
from lightning_llmft.campaign.trials import Target, Trials
from tests.campaign.recipes import plan
from tests.campaign.test_trials import fork_of, stepped, trial

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
IN_OPERATOR = {"site": "operator", "step": 17, "module": None, "parameter": None, "bits": None, "corruption": "zeros"}


@pytest.fixture
def outcome_under(make_runner):
    runner = make_runner(plan())
    fork, _ = fork_of(runner)
    twin, *others = (Course(**reference(runner, "32-true", 16, number, fork)) for number in range(3))
    band = Band(twin, others, higher_is_better=False)
    return lambda one, **asked: full_trial(make_runner(plan(protection=asked)), one, fork, band, protected=bool(asked))


@pytest.mark.slow
def test_a_mild_error_in_a_product_is_removed_only_by_its_checksum(outcome_under):
    mild = trial(site="matmul", parameter=None, product="forward", corruption="zero", bits=None)
    assert not outcome_under(mild)["identical"] and not outcome_under(mild, recovery=True)["identical"]
    checked = outcome_under(mild, check_matmuls=True)
    assert checked["identical"] and checked["verdicts"] == ["transient"]
    assert outcome_under(mild, check_matmuls=True, recovery=False)["outcome"] == "stopped"


@pytest.mark.slow
def test_a_bad_device_errs_to_the_end_and_operator_checks_remove_that(outcome_under):
    bad = trial(**IN_OPERATOR, rate=0.7)
    assert not outcome_under(bad)["identical"]
    checked = outcome_under(bad, check_operators=True)
    assert checked["identical"] and len(checked["losses"]) == 10 and len(checked["verdicts"]) > 2


@pytest.mark.slow
def test_an_operator_is_drawn_from_the_whole_pass(outcome_under):
    struck = [outcome_under(trial(**IN_OPERATOR, seed=seed))["target"] for seed in range(6)]
    assert sum(not name.endswith("#0") for name in struck) >= 2


@pytest.mark.slow
def test_each_product_that_is_drawn_is_struck(make_runner):
    runner = make_runner(plan(step_trials=30, faults={"sites": ["matmul"]}))
    trials = Trials(runner.plan, [Target(**target) for target in survey(runner)["targets"]])
    drawn = [trials[one] for one in trials.ids("step")]
    assert {one.product for one in drawn} == {"forward", "input_grad", "weight_grad"}
    rows = stepped(runner, drawn, fork_of(runner)[0])[1].values()
    assert all(row["changed"] for row in rows) and {row["outcome"] for row in rows} == {"harmless", "harmful"}


@pytest.mark.slow
def test_a_campaign_with_them_reports_what_protection_missed():
    faults = {"sites": ["matmul", "operator"], "rates": ["once", 0.5], "bits": "top_exponent", "counts": 20}
    campaign.run(plan(faults=faults, full_trials=10, protection={"check_matmuls": True}), "out", workers=1)
    rows = [json.loads(line) for line in Path("out/trials.jsonl").read_text().splitlines()]
    assert len(rows) == 34 and not any("error" in row or "protected_error" in row for row in rows)
    assert {row.get("rate") for row in rows if row["site"] == "operator"} == {None, 0.5}
    page = Path("out/report.html").read_text()
    assert "Damage that protection missed, by layer" in page and "in 50.0% of passes" in page
    assert MEANINGS["spike"] in page
    hues = {
        name: set(re.findall(r"hsl\((\d+)", "".join(re.findall(rf"(?s)<tr><th>{name}</th>.*?</tr>", page))))
        for name in ("masked", "divergence")
    }
    assert hues["masked"] and hues["divergence"] and hues["masked"].isdisjoint(hues["divergence"])


def test_a_miss_is_damage_that_protection_neither_removed_nor_stopped():
    ends = [("divergence", "masked"), ("spike", "stopped"), ("divergence", "spike"), ("masked", "masked")]
    known = trial(site="weight").columns() | {"forked_exactly": True, "changed": 0, "identical": False}
    rows = [known | {"id": n, "outcome": bare, "protected_outcome": after} for n, (bare, after) in enumerate(ends)]
    assert Tally(rows).cells["missed full", "layer"] == {("head", "weight"): {"caught": 2, "missed": 1}}
    assert MEANINGS.keys() == {*OUTCOMES, *NO_OUTCOME, "harmless", "harmful"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"faults": {"rates": 0.1}}, "applies only to the site operator"),
        ({"faults": {"sites": "operator", "rates": "30%"}}, "once, or a chance such as 0.3"),
        ({"faults": {"sites": "operator", "rates": 2}}, "`faults.rates` must be"),
        ({"faults": {"sites": "operator"}}, "`step_trials` needs one of the sites"),
        ({"protection": {"check_matmuls": "yes", "false_alarm_rate": 2}}, "(?s)check_matmuls.*false_alarm_rate"),
    ],
)
def test_wrong_keys_are_refused(changes, message):
    with pytest.raises(ConfigurationError, match=message):
        campaign.run(plan(**changes), "out")


def test_the_findings_count_what_was_found_and_do_not_call_a_stop_harm():
    known = trial(site="weight").columns() | {"forked_exactly": True, "changed": 0, "identical": False}
    pairs = [("masked", ["transient"], True), ("masked", ["reproducible"], False), ("stopped", ["persistent"], False)]
    keys = ("protected_outcome", "protected_verdicts", "protected_identical")
    rows = [known | {"id": n, "outcome": "masked"} | dict(zip(keys, pair, strict=True)) for n, pair in enumerate(pairs)]
    found, stops = _protection_findings(Tally(rows))
    assert found == "Protection found a fault in 2 of 3 runs, and 1 ended with the clean run's bits."
    assert "intended answer" in stops


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"protection": {"check_matmuls": True}}, "without `paired`"),
        ({"paired": True, "protection": {"recovery": False, "probation": 5, "check_matmuls": True}}, ": probation."),
        ({"faults": {"sites": "operator", "rates": 0.3, "kinds": "permanent"}}, "`faults.rates`"),
        ({"faults": {"sites": "operator", "modules": "*.mlp"}}, "`faults.modules`"),
    ],
)
def test_a_key_without_effect_is_named(keys, named):
    least = {"model": "tests.support.TinyLM", "full_trials": 1}
    assert not list(unused_keys(checked_plan(least)))
    (note,) = unused_keys(checked_plan(least | keys))
    assert named in note
