"""Trials in this process, on real fits."""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_llmft import ConfigurationError, FaultDetector, FaultInjector, FeatureExtractor
from lightning_llmft.campaign.clean_run import clean_run
from lightning_llmft.campaign.full_trials import FailedBeforeFault, full_trial, reference
from lightning_llmft.campaign.outcomes import Band, Course
from lightning_llmft.campaign.protection import protection
from lightning_llmft.campaign.step_trials import step_trials
from lightning_llmft.campaign.survey import survey
from lightning_llmft.campaign.trial_runner import Fork
from lightning_llmft.campaign.trials import Target, Trial, Trials
from tests.campaign.recipes import HERE, classifier, plain_plan, plan
from tests.support import TinyLM, bits, fit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*never struck", "ignore:Be aware that when using `ckpt_path`"),
]
STATEFUL = {"model": f"{HERE}.Stateful", "data": f"{HERE}.Data", "trainer": {"accumulate_grad_batches": 2}}


def fork_of(runner, phase=16, precision="32-true"):
    result = clean_run(runner, precision, [phase], Path.cwd())
    saved = result["forks"].get(phase)
    return saved and Fork(Path(saved["file"]), saved["position"]), result["digests"].get(phase)


def trial(**fields):
    base = {"id": "full-000000", "trial": "full", "precision": "32-true", "phase": 16, "step": 16, "seed": 0}
    fault = {"module": "head", "parameter": "head.weight", "corruption": "flip", "bits": "top_exponent", "bit_count": 1}
    return Trial(**base | fault | {"region": "element", "count": 1, "kind": "transient"} | fields)


def stepped(runner, trials, fork, expected=None):
    results = {}

    @contextmanager
    def running(unit):
        yield results.setdefault(unit, {})

    step_trials(runner, trials, fork, running, expected)
    return bits(results), results


@pytest.mark.parametrize("phase", [2, 10, 11, 12, 13])  # epochs have 4 steps here
def test_a_fork_goes_on_as_the_clean_run_does(make_runner, phase):
    runner = make_runner(plan(**STATEFUL, faults={"phases": [phase]}))
    fork, digest = fork_of(runner, phase)
    assert (fork is None) == (phase == 2)
    forked = reference(runner, "32-true", phase, 0, fork)
    assert forked["digests"]["0"] == digest
    assert forked == reference(runner, "32-true", phase, 0, None)


@pytest.mark.parametrize(("trainer", "epochs"), [({}, 3), ({"max_epochs": 7}, 7), ({"max_steps": 45}, 5)])
def test_an_everyday_recipe_trains_and_validates_as_in_its_own_fit(make_runner, trainer, epochs):
    runner = make_runner(plan(model=f"{HERE}.Everyday", data=None, metric="val_loss/dataloader_idx_1", trainer=trainer))
    runner.fit(module := runner.module(), "32-true", [])
    assert module.trainer.lr_scheduler_configs[0].scheduler.T_max == epochs
    expected = module.eval().loss(next(iter(module.val_dataloader()[1]))).item()
    assert runner.held_out(module, "32-true") == pytest.approx(expected)


@pytest.mark.parametrize(("model", "exact"), [("tests.support.TinyLM", True), (f"{HERE}.Forgetful", False)])
def test_a_step_trial_knows_whether_it_forked_exactly(make_runner, model, exact):
    runner, one = make_runner(plan(model=model)), trial(site="weight_grad")
    assert stepped(runner, [one], *fork_of(runner))[1][one.id]["forked_exactly"] == exact


def test_other_seeds_part_from_the_twin_at_the_phase(make_runner):
    runner = make_runner(plan())
    twin, other = (reference(runner, "32-true", 16, number, None) for number in (0, 1))
    assert twin["digests"]["0"] == other["digests"]["0"]
    assert twin["losses"][0] != other["losses"][0]


@pytest.mark.parametrize("site", ["activation", "activation_grad", "weight_grad", "weight"])
def test_a_step_trial_measures_what_a_real_run_would(make_runner, site):
    runner = make_runner(plan())
    module = {"module": "blocks.0.mlp.0", "parameter": None if "act" in site else "blocks.0.mlp.0.weight"}
    one = trial(site=site, step=18, corruption=f"{HERE}.doubles", bits=None, count=300, **module)

    class Grabs(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.gradient = torch.cat([weight.grad.flatten() for weight in module.parameters()])
            trainer.should_stop = trainer.global_step == 18

    clean, faulty, extractor = Grabs(), Grabs(), FeatureExtractor()
    runner.fit(runner.module(), "32-true", [clean])
    runner.fit(runner.module(), "32-true", [faulty, extractor, FaultDetector(), FaultInjector([one.fault()], seed=0)])
    row = stepped(runner, [one], fork_of(runner)[0])[1][one.id]
    harm = float((faulty.gradient - clean.gradient).norm() / clean.gradient.norm())
    assert 0 < row["harm"] == pytest.approx(harm, rel=1e-4)
    assert row["features"] == pytest.approx(list(extractor.features.values()), rel=1e-6)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_step_trials_leave_nothing_to_each_other(make_runner, precision):
    runner = make_runner(plan(**STATEFUL, faults={"precisions": precision, "kinds": ["transient", "permanent"]}))
    space = Trials(runner.plan, [Target(**target) for target in survey(runner)["targets"]])
    trials, fork = [space[one] for one in space.ids("step")], fork_of(runner, precision=precision)[0]
    together, rows = stepped(runner, trials, fork)
    assert {row["outcome"] for row in rows.values()} >= {"harmless", "harmful"}
    assert stepped(runner, trials[-1:], fork)[0] == {trials[-1].id: together[trials[-1].id]}


@pytest.fixture
def judge(make_runner):
    runner = make_runner(plan(horizon=20))
    fork = fork_of(runner)[0]
    twin, *others = (Course(**reference(runner, "32-true", 16, number, fork)) for number in range(4))
    band = Band(twin, others, higher_is_better=False)
    return lambda one: [full_trial(runner, one, fork, band, protected=protected) for protected in (False, True)]


def test_a_non_finite_run_and_a_repaired_one_both_end_early(judge):
    bare, protected = judge(trial(site="activation", parameter=None, count=500))
    assert (bare["outcome"], len(bare["losses"]), bare["changed"]) == ("divergence", 1, 500)
    assert (protected["outcome"], len(protected["losses"]), protected["identical"]) == ("masked", 1, True)
    assert protected["verdicts"] == ["transient"]


def test_a_small_fault_is_masked_without_being_identical(judge):
    bare, _ = judge(trial(site="weight", bits=10))
    assert (bare["outcome"], bare["identical"], len(bare["losses"])) == ("masked", False, 20)


def test_a_tensor_that_stops_learning_is_latent_damage(judge):
    bare, protected = judge(trial(site="weight_grad", parameter="norm.bias", count=32))
    assert (bare["outcome"], bare["stalled"]) == ("latent_damage", ["norm.bias"])
    assert protected["identical"]


def test_lost_weights_degrade_sharply(judge):
    bare, protected = judge(trial(site="weight", corruption="zero", bits=None, region="row", count=48))
    assert (bare["outcome"], protected["outcome"]) == ("sharp_degradation", "masked")
    assert bare["held_out"] > bare["clean_held_out"]


def test_protection_stops_at_a_permanent_fault(judge):
    assert judge(replace(trial(site="weight"), kind="permanent"))[1]["outcome"] == "stopped"


def test_the_survey_finds_layers_inside_matching_blocks(make_runner):
    found = survey(make_runner(plan(faults={"modules": ["blocks.1.mlp"]})))
    assert {target["name"]: target["size"] for target in found["targets"]} == {
        "blocks.1.mlp.0": 32 * 64 + 64,
        "blocks.1.mlp.1": 0,
        "blocks.1.mlp.2": 64 * 32 + 32,
        "blocks.1.mlp.3": 0,
    }


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (plan(metric="val_los", faults={"modules": "*.mpl"}), r"(?s)blocks\.0\.mlp.*'val_loss'\?"),
        (plan(faults={"modules": "*.mlp.1"}), "has weight_grad, which none"),
        (plan(faults={"corruptions": "torch.seed"}), "must return a tensor"),
        (plan(model=f"{HERE}.Unrepeatable"), "self-test failed"),
        (plan(model=f"{HERE}.classifier"), "give `optimizer` and `loss`"),
        (plan(data="tests.support.loader"), "needs held-out data"),
        (plain_plan(optimizer="torch.optim.SGD"), "keeps no state"),
        (plan(trainer={"max_epochs": 2}), "at least 3"),
        (plan(data=None), "`data` is missing"),
    ],
)
def test_the_survey_refuses(make_runner, bad, message):
    with pytest.raises(ConfigurationError, match=message):
        survey(make_runner(bad))


def test_a_lightning_checkpoint_brings_its_optimizer(make_runner):
    earlier = fit(steps=10)
    earlier.trainer.save_checkpoint("start.ckpt", weights_only=False)

    class Looks(L.Callback):
        def on_train_start(self, trainer, module):
            self.state = bits([module.state_dict(), trainer.optimizers[0].state_dict()])
            trainer.should_stop = True

    runner, looks = make_runner(plan(checkpoint="start.ckpt")), Looks()
    runner.fit(runner.module(), "32-true", [looks])
    assert looks.state == bits([earlier.model.state_dict(), earlier.trainer.optimizers[0].state_dict()])


def test_a_plain_model_starts_from_its_state_dict(make_runner):
    torch.save(classifier().state_dict(), "start.pt")
    assert (
        survey(make_runner(plain_plan(checkpoint="start.pt")))["digest"] != survey(make_runner(plain_plan()))["digest"]
    )


@pytest.mark.parametrize(
    ("content", "message"), [(TinyLM, "only unpickling"), (lambda: classifier().state_dict(), "does not fit")]
)
def test_a_wrong_checkpoint_is_refused(make_runner, content, message):
    torch.save(content(), "start.pt")
    with pytest.raises(ConfigurationError, match=message):
        survey(make_runner(plan(checkpoint="start.pt")))


def test_a_run_is_freed_before_the_next_begins(make_runner):
    runner = make_runner(plan())
    runner.fit(module := runner.module(), "32-true", protection(runner.plan.protection))
    weight = weakref.ref(module.head.weight)
    del module
    runner.module()
    assert weight() is None


def test_an_error_before_the_fault_is_not_the_trials(make_runner):
    runner = make_runner(plan(protection={"max_host_gb": 1e-9}))
    twin = Course(**reference(runner, "32-true", 16, 0, None))
    with pytest.raises(FailedBeforeFault) as error:
        full_trial(runner, trial(site="weight"), None, Band(twin, [twin], higher_is_better=False), protected=True)
    assert "host memory" in str(error.value.__cause__)
