import pytest
import torch

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.erring import erring
from lightning_llmft.faults.fault import SHAPES

LEFT, RIGHT = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", SHAPES)
def test_an_error_has_its_shape_and_ends_with_the_block(shape):
    clean = LEFT @ RIGHT
    with erring(1.0, shape=shape) as struck:
        wrong = LEFT @ RIGHT
    assert int((wrong != clean).sum()) == len(SHAPES[shape]) == struck[0].elements
    assert torch.equal(LEFT @ RIGHT, clean)


def test_executions_err_at_the_rate_and_by_the_seed():
    def wrong_ones(seed):
        with erring(0.1, seed=seed):
            results = [LEFT @ RIGHT for _ in range(500)]
        return [place for place, one in enumerate(results) if not torch.equal(one, LEFT @ RIGHT)]

    assert 30 <= len(wrong_ones(0)) <= 70
    assert wrong_ones(0) == wrong_ones(0) != wrong_ones(1)


def test_only_what_is_asked_for_errs():
    half, whole = LEFT.bfloat16(), (10 * LEFT).to(torch.int8)

    def struck_with(**only):
        with erring(1.0, **only) as struck:
            LEFT @ RIGHT, half @ half, half.exp(), torch._int_mm(whole, whole)
        return [(one.operator, one.dtype) for one in struck]

    assert struck_with(dtype=torch.bfloat16, family="product", device="cpu") == [("mm", torch.bfloat16)]
    assert struck_with(dtype=torch.int8) == [("_int_mm", torch.int32)]
    assert struck_with(family="other") == [("exp", torch.bfloat16)]
    assert struck_with(device="cuda") == []


def test_the_same_inputs_can_give_the_same_wrong_result():
    clean = LEFT @ RIGHT
    with erring(1.0, repeats_exactly=True):
        first, second = LEFT @ RIGHT, LEFT @ RIGHT
    assert torch.equal(first, second)
    assert not torch.equal(first, clean)


def test_a_rate_is_a_chance():
    with pytest.raises(ConfigurationError, match="`rate`"), erring(2.0):
        pass
