from collections import Counter

import numpy as np
import pytest
import torch

from lightning_llmft import ConfigurationError, DualRecovery, Fault, FaultInjector, LLMFTWarning
from lightning_llmft.pytorch.bits import words
from tests.support import bits, events, fit, gradient_fault, same_weights, weight_fault

# Bit 0 is the least significant.
FIELDS = {
    "float32": {"mantissa": range(23), "exponent": range(23, 31), "sign": [31]},
    "bfloat16": {"mantissa": range(7), "exponent": range(7, 15), "sign": [15]},
    "float16": {"mantissa": range(10), "exponent": range(10, 15), "sign": [15]},
}
PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-true", "float16": "16-mixed"}


def inject(*faults, seed=0, steps=4, **options):
    return fit([FaultInjector(faults, seed=seed)], steps=steps, **options)


def changed_bits(flip):
    pair = torch.tensor([flip.old, flip.new], dtype=getattr(torch, flip.dtype))
    old, new = (int.from_bytes(value[None].view(torch.uint8).numpy().tobytes(), "little") for value in pair)
    return old ^ new


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "site", ["activation", "activation_grad", "weight_grad", "weight", "optimizer_state", "update"]
)
def test_each_site_changes_the_weights(site, dtype):
    precision = PRECISIONS[dtype]
    run = inject(Fault(step=2, site=site, module="head", bits="sign", count=20), precision=precision)
    assert [(flip.step, flip.site, flip.dtype) for flip in run.flips] == [(2, site, dtype)] * 20
    assert all(flip.new == -flip.old and flip.target.startswith("head") for flip in run.flips)
    assert bits(run.state()["optimizers"]) != bits(fit(steps=4, precision=precision).state()["optimizers"])


def test_a_flipped_loss_is_what_the_trainer_sees():
    (flip,) = inject(Fault(step=2, site="loss", bits="sign")).flips
    assert flip.new == -flip.old < 0


@pytest.mark.parametrize("dtype", FIELDS)
@pytest.mark.parametrize("field", ["sign", "exponent", "mantissa"])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_one_bit_of_the_field_flips(dtype, field):
    faults = [Fault(step=0, site="activation_grad", module="head", bits=field, element=index) for index in range(30)]
    flips = inject(*faults, steps=1, precision=PRECISIONS[dtype]).flips
    assert [flip.element for flip in flips] == list(range(30))
    assert all(flip.dtype == dtype and flip.bit in FIELDS[dtype][field] for flip in flips)
    assert all(changed_bits(flip) == 1 << flip.bit for flip in flips if not np.isnan(flip.new))


def test_the_recorded_value_is_the_one_in_memory():
    run = inject(Fault(step=3, site="update", parameter="head.weight", element=7, bits=25))
    assert run.model.head.weight.view(-1)[7] == run.flips[0].new
    assert fit(steps=4).model.head.weight.view(-1)[7] == run.flips[0].old
    assert [(row["event"], row["new"]) for row in events()] == [("flip", run.flips[0].new)]


def test_a_micro_batch_is_chosen():
    (flip,) = inject(gradient_fault(1, micro_batch=2), accumulate_grad_batches=4).flips
    assert (flip.step, flip.micro_batch) == (1, 2)


def test_a_rate_draws_from_its_own_seed_alone():
    fault = Fault(rate=0.25, site="weight_grad", bits=0)
    first, again, other = (inject(fault, seed=seed, steps=80) for seed in (1, 1, 2))
    assert 8 <= len(first.flips) <= 35
    assert len({flip.target for flip in first.flips}) > 3
    assert first.flips == again.flips != other.flips
    assert bits(first.generators) == bits(fit(steps=80).generators)


def test_how_long_each_kind_lasts():
    def steps(kind):
        return [flip.step for flip in inject(gradient_fault(5, bits=0, kind=kind), steps=40).flips]

    assert steps("transient") == [5]
    assert steps("permanent") == list(range(5, 40))
    intermittent = steps("intermittent")
    assert intermittent[0] == 5
    assert 5 < len(intermittent) < 30


def test_a_permanent_fault_strikes_every_replay():
    fault = gradient_fault(3, bits=0, kind="permanent")
    flips = fit([FaultInjector([fault]), DualRecovery(audit_every=1)], steps=4).flips
    assert [(flip.step, flip.attempt) for flip in flips] == [(3, 0), (3, 1)]


def test_without_faults_nothing_changes():
    assert same_weights(inject(), fit(steps=4))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"site": "activation", "module": "blocks.0.mpl"}, r"blocks\.0\.mlp"),
        ({"site": "weight", "parameter": "head.wieght"}, r"head\.weight"),
        ({"site": "optimizer_state", "state": "exp_av"}, "exp_avg"),
        ({"site": "weight", "module": "blocks.0.mlp.1"}, "no floating-point parameter"),
        ({"site": "weight", "bits": 32}, "bits 0 to 31"),
        ({"site": "weight", "parameter": "head.bias", "element": 48}, "48 elements"),
    ],
)
def test_a_fault_that_cannot_strike_is_an_error(fields, message):
    with pytest.raises(ConfigurationError, match=message):
        inject(Fault(step=2, **fields))


def test_a_fault_that_never_struck_is_reported():
    with pytest.warns(LLMFTWarning, match=r"never struck.*step 99"):
        inject(weight_fault(1), weight_fault(99))
    assert [row["event"] for row in events()] == ["flip", "never_struck"]


def test_every_problem_of_a_fault_is_listed_at_once():
    with pytest.raises(ConfigurationError) as error:
        Fault(site="loss", parameter="head.weight", bits="exponant", count=0, kind="stuck")
    for word in ("`step` or `rate`", "`parameter`", "exponant", "`count`", "intermittent"):
        assert word in str(error.value)


def struck_weights(**fields):
    """The head's 48×32 weights after a fault in the last update, those of a clean run, and the flips."""
    run = inject(Fault(step=1, site="update", parameter="head.weight", **fields), steps=2)
    return run.model.head.weight.data, fit(steps=2).model.head.weight.data, run.flips


def test_several_bits_flip_in_each_element():
    struck, clean, flips = struck_weights(bits=31, bit_count=3, count=5)
    masks = [mask % 2**32 for mask in (words(struck) ^ words(clean)).flatten().tolist() if mask]
    assert masks == [flip.mask for flip in flips]
    assert [(mask.bit_count(), mask >> 31) for mask in masks] == [(3, 1)] * 5


@pytest.mark.parametrize(("corruption", "sign"), [("stuck_at_0", 1), ("stuck_at_1", -1)])
def test_a_stuck_bit_changes_only_the_elements_that_had_the_other_value(corruption, sign):
    struck, clean, flips = struck_weights(corruption=corruption, bits="sign", region="row", element=40)
    assert torch.equal(struck[1], sign * clean[1].abs())
    assert 0 < len(flips) == (struck != clean).sum() < 32


@pytest.mark.parametrize(
    ("region", "count", "area"),
    [("element", 2, np.s_[17, 20:22]), ("row", 2, np.s_[17:19]), ("tile", 1, np.s_[16:32, 16:])],
)
def test_regions_are_zeroed(region, count, area):
    struck, clean, _ = struck_weights(corruption="zero", region=region, count=count, element=17 * 32 + 20)
    clean[area] = 0
    assert torch.equal(struck, clean)


def test_drawn_tiles_are_aligned_and_end_at_the_edge():
    fault = Fault(step=0, site="weight", parameter="head.bias", region="tile", count=2, corruption="zero")
    tiles = Counter(flip.element // 16 for flip in inject(fault, steps=1).flips)
    assert list(tiles.values()) == [16, 16]


def test_random_values_use_every_bit():
    struck, clean, flips = struck_weights(corruption="random", region="tile")
    assert len(flips) == (words(struck) != words(clean)).sum() == 256
    assert all(64 < sum(flip.mask >> bit & 1 for flip in flips) < 192 for bit in range(32))


def test_a_function_corrupts_and_its_checkpoint_loads():
    def jitter(values, generator):
        return values + 1 + torch.rand(values.shape, generator=generator)

    struck, clean, flips = struck_weights(corruption=jitter, count=3)
    assert ((struck - clean) >= 1).sum() == 3
    assert flips == struck_weights(corruption=jitter, count=3)[2]

    fault = weight_fault(0, bits="exponent", corruption=jitter)
    first = inject(fault, steps=1)
    first.trainer.save_checkpoint("saved.ckpt", weights_only=False)
    assert inject(fault, steps=2, ckpt_path="saved.ckpt").flips == first.flips


def test_a_function_that_returns_the_wrong_thing_is_named():
    with pytest.raises(ConfigurationError, match=r"must return a tensor of shape \(1,\), got NoneType"):
        struck_weights(corruption=lambda values, generator: None)


def test_bits_do_not_go_with_whole_values():
    with pytest.raises(ConfigurationError, match="apply only to"):
        Fault(step=0, site="weight", corruption="zero", bits=3)
