from collections import Counter
from pathlib import Path

import pytest

from lightning_llmft import ConfigurationError, campaign
from lightning_llmft.campaign.plan_checks import checked_plan
from lightning_llmft.campaign.trials import Target, Trials
from lightning_llmft.files.yaml_files import read_yaml
from tests.campaign import recipes
from tests.campaign.recipes import plan
from tests.support import TinyLM

SHIPPED = sorted((Path(__file__).parents[2] / "recipes" / "campaigns").glob("*.yaml"))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_the_shipped_plans_are_valid(path):
    assert checked_plan(read_yaml(path, "plan")).full_trials > 0


def test_all_problems_are_listed_before_any_work():
    bad = plan(
        model={"class_path": "tests.support.TinyLM", "init_args": {"lrr": 1}},
        data="tests.campaign.recipes.loader",
        horizn=5,
        clean_runs=1,
        protection={"snapshot_every": 0},
        faults={"sites": ["weights"], "bit": 3},
    )
    with pytest.raises(ConfigurationError) as error:
        campaign.run(bad, "out")
    for part in ("'horizon'", "`clean_runs`", "'weight'?", "'bits'?", "'lr'?", "'loaders'?", "`snapshot_every`"):
        assert part in str(error.value)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "`model` is missing"),
        ({"model": "TinyLM"}, "needs a `class_path`"),
        ({"model": "__main__.Model", "seed": -1}, "move it into a module"),
        ({"model": TinyLM()}, "`model` is a TinyLM"),
        ({"data": lambda: None}, "top level of a module"),
        ({"step_trials": 0, "full_trials": 0}, "give `step_trials`"),
        ({"full_trials": 0}, "`paired` needs"),
        ({"paired": "some"}, "`paired` must be True or False, or damaged"),
        ({"step_trials": "30,000"}, "`step_trials` must be an integer"),
        ({"version": 2}, "version 1"),
        ({"devices": ["cpu", "cuda:0"]}, "`devices`"),
        ({"devices": 2}, "`devices`"),
        ({"checkpoint": "missing.ckpt"}, "no file missing.ckpt"),
        ({"trainer": {"max_steps": 20}}, "at least 26"),
        ({"trainer": {"precision": "bf16-mixed"}}, "`trainer.precision` is not a key"),
        ({"slurm": {"sbatch": {"time": "1\nreboot"}}}, "one line"),
        ({"faults": {"sites": "update"}}, "need a full trial"),
        ({"faults": {"sites": []}}, "is empty"),
        ({"faults": {"sites": [["weight"]]}}, "must be one of"),
        ({"faults": {"counts": {1: 0.5}}}, "integer"),
        ({"faults": {"bits": 30, "precisions": ["32-true", "bf16-mixed"]}}, "16 bits"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ConfigurationError, match=message):
        checked_plan(plan(**changes))


def test_python_may_give_classes_and_functions():
    assert checked_plan(plan(model=TinyLM, data=recipes.loaders)) == checked_plan(plan())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_yaml_is_read_as_people_mean_it(encoding):
    Path("plan.yaml").write_bytes("a: 1e-4\r\nb: 010\r\nc: 1:30:00\r\nd: 30_000\r\né: 2026-01-01\r\n".encode(encoding))
    assert read_yaml(Path("plan.yaml"), "plan") == {"a": 1e-4, "b": 10, "c": "1:30:00", "d": 30000, "é": "2026-01-01"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: `seed` is given twice"),
        ("faults:\n  modules: *.mlp\n", "in quotes"),
        ("faults:\n\tbits: 3\n", "not tabs"),
        ("model: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("model: &a [*a]\n", "refer to itself"),
        ("model: a.b\nfaults:\n  sites: [wieght]\n", "plan.yaml, line 3, sets `faults.sites`"),
        ("seed: 1\n\nsead: 2\n", "plan.yaml, line 3, sets `sead`"),
        ("paired: !!bool x\n", "does not fit its"),
        ("seed: 1\n\a", "line 2, holds a control character"),
        ("", "must be a mapping"),
    ],
)
def test_a_bad_file_is_explained(text, message):
    Path("plan.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match=message):
        campaign.run("plan.yaml", "out")


def drawn(kind, **changes):
    def layer(name, trained):
        weights = {"parameters": ["w"], "trained": trained, "stateful": trained}
        return Target(name=name, size=4, has_output=True, has_gradient=bool(trained), **weights)

    targets = [layer("frozen", []), layer("linear", ["w"])]
    trials = Trials(checked_plan(plan(step_trials=1000, full_trials=1000, **changes)), targets)
    return [trials[one] for one in trials.ids(kind)]


def test_precisions_and_phases_get_exactly_their_shares():
    trials = drawn("full", faults={"precisions": {"32-true": 9, "bf16-mixed": 1}, "phases": [5, 50]})
    counts = Counter((trial.precision, trial.step) for trial in trials)
    assert counts == {("32-true", 5): 450, ("32-true", 50): 450, ("bf16-mixed", 5): 50, ("bf16-mixed", 50): 50}


def test_draws_follow_the_weights_and_fit_their_site():
    trials = drawn("step", faults={"corruptions": {"flip": 3, "zero": 1}})
    assert 200 < sum(trial.corruption == "zero" for trial in trials) < 300
    assert {trial.site for trial in trials if trial.module == "frozen"} == {"activation", "weight"}
    assert {trial.site for trial in trials} == {"activation", "activation_grad", "weight_grad", "weight"}
    assert {trial.step for trial in trials} == set(range(16, 26))
    assert all(trial.fault().step == trial.step for trial in trials)
    assert trials != drawn("step", seed=1, faults={"corruptions": {"flip": 3, "zero": 1}})
