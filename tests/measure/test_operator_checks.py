"""Operators that run twice, with a stand-in for the hardware beneath them."""

import itertools
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.pytorch.operators import intercept
from tests.support import bits

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@contextmanager
def checked(repairs=True, checks=None):
    checks = checks or OperatorChecks(nn.Identity())
    checks.is_allowed, checks.is_on, checks.repairs = True, True, repairs
    checks.attach()
    try:
        yield checks
    finally:
        checks.detach()


@contextmanager
def hardware(name, change, executions=(0,)):
    """``change`` gets the first result of these executions of one operator, or of all."""
    count, struck = itertools.count(), []

    def layer(operator, args, kwargs, execute):
        output = execute()
        if name in operator.name and (number := next(count)) in (executions or [number]):
            struck.append(number)
            change(operator.results(output, args, kwargs)[0], number)
        return output

    stop = intercept(layer, as_hardware=True)
    try:
        yield
    finally:
        stop()
    assert struck


def flat(tensor):
    return tensor.as_strided((tensor.numel(),), (1,))


def four_off(result, number):
    flat(result)[40 + 9 * number :][:4] *= 1.25


def last_bit(result, number):
    flat(result).view(torch.int32 if result.dtype == torch.float32 else torch.int16)[number::97] ^= 1


HAS_GROUPS = hasattr(torch, "_grouped_mm")


def work(dtype=torch.float32):
    """Products, attention, a norm, experts, and a scatter in place. Returns the loss and the gradients."""
    torch.manual_seed(0)
    x, w, experts = (torch.randn(size).to(dtype).requires_grad_() for size in [(32, 16), (16, 16), (3, 16, 16)])
    heads = F.layer_norm(x @ w, [16]).view(1, 32, 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(32, 16)
    mixed, ends = F.dropout(mixed), torch.tensor([8, 8, 32], dtype=torch.int32)
    routed = torch._grouped_mm(mixed, experts, ends) if HAS_GROUPS else mixed @ experts[0]
    loss = x.clone().index_add_(0, torch.arange(32) // 2, routed).float().square().mean()
    return bits([loss, torch.autograd.grad(loss, [x, w, experts]), torch.get_rng_state()])


OPERATORS = ["mm", "layer_norm", "layer_norm_backward", "attention", "cpu_backward", "index_add"]
OPERATORS += ["grouped_mm"] * HAS_GROUPS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_mild_fault_is_proven_and_repaired(name, dtype):
    with hardware(name, four_off):
        damaged = work(dtype)
    with hardware(name, four_off), checked() as checks:
        repaired = work(dtype)
    assert damaged != work(dtype) == repaired
    (found,) = checks.take()
    assert (name in found.operator, found.is_backward, found.is_settled) == (True, "backward" in name, True)


@pytest.mark.parametrize("name", ["mm", "index_add"])
@pytest.mark.parametrize("execution", [0, 1])
def test_without_repairs_the_pass_keeps_its_first_result(name, execution):
    with hardware(name, four_off):
        damaged = work()
    with hardware(name, four_off, [execution]), checked(repairs=False) as checks:
        kept = work()
    assert kept == (work() if execution else damaged)
    assert len(checks.take()) == 1


def test_an_operator_that_is_wrong_in_every_execution_is_outvoted_element_by_element():
    left, right = torch.randn(32, 16), torch.randn(16, 16)
    with hardware("mm", four_off, None), checked() as checks:
        product = left @ right
    assert torch.equal(product, left @ right)
    assert [found.is_settled for found in checks.take()] == [True]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_product_that_is_wrong_in_the_same_way_each_time(dtype):
    torch.manual_seed(0)
    left, right = torch.randn(16, 32).to(dtype).T, torch.randn(16, 16).to(dtype)
    with hardware("mm", lambda result, _: flat(result)[:256:8].zero_(), None), checked() as checks:
        left @ right
    assert [found.is_settled for found in checks.take()] == [False]


def test_an_error_in_elements_far_below_the_scale_of_their_row():
    values = torch.full((8, 64), 1e-6).index_fill_(1, torch.tensor([0]), 1.0)
    with hardware("mul", four_off), checked() as checks:
        doubled = values * 2
    assert torch.equal(doubled, values * 2)
    assert [found.elements for found in checks.take()] == [4]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("executions", [None, [0], [1], [0, 3]], ids=str)
@pytest.mark.parametrize("name", ["mm", "cpu_backward", "index_add"])
def test_round_off_is_no_fault_however_rare(name, executions, dtype):
    with hardware(name, last_bit, executions), checked() as checks:
        work(dtype)
    assert checks.take() == []
    assert checks.has_varied


def test_a_fault_stands_out_from_the_noise_of_its_own_operator():
    with hardware("cpu_backward", last_bit, None), checked() as checks:
        work(torch.bfloat16)
    assert list(checks.noise) == ["_scaled_dot_product_flash_attention_for_cpu_backward"]
    with hardware("cpu_backward", last_bit, None), hardware("cpu_backward", four_off), checked(checks=checks):
        work(torch.bfloat16)
    assert len(checks.take()) == 1


@pytest.mark.parametrize("rarely", [False, True])
@pytest.mark.parametrize(("terms", "rows", "width"), [(4096, 1, 1), (512, 8, 16), (96, 32, 16), (3, 1, 2)])
def test_a_scatter_whose_terms_arrive_in_any_order_and_cancel(terms, rows, width, rarely):
    """As with a GPU's atomic additions, each term is rounded into bf16."""
    source = torch.Generator().manual_seed(0)

    def atomics(operator, args, kwargs, execute):
        if operator.name != "index_add":
            return execute()
        total, _, _, values = args
        is_shuffled = not rarely or torch.rand((), generator=source) < 0.2
        for term in torch.randperm(terms, generator=source).tolist() if is_shuffled else range(terms):
            total[term % rows] += values[term]
        return total

    stop = intercept(atomics, as_hardware=True)
    try:
        with checked() as checks:
            for _ in range(max(3, 1000 // terms)):
                values = torch.randn(terms, width, generator=source)
                values = (values - values.mean(0)).bfloat16()
                torch.zeros(rows, width).bfloat16().index_add_(0, torch.arange(terms) % rows, values)
    finally:
        stop()
    assert checks.take() == []
    assert checks.has_varied


@pytest.mark.skipif(not HAS_GROUPS, reason="needs a newer PyTorch")
def test_rows_that_no_expert_writes_may_hold_anything():
    tokens, experts, ends = torch.randn(32, 16), torch.randn(2, 16, 16), torch.tensor([8, 24], dtype=torch.int32)
    with hardware("grouped_mm", lambda result, _: result[24:].fill_(7.0)), checked() as checks:
        torch._grouped_mm(tokens, experts, ends)
    assert checks.take() == []


def other_formulas():
    """Autograd has other formulas for these under a dispatch mode. The rest write or draw."""
    torch.manual_seed(0)
    x, norm = torch.rand(8, 33, requires_grad=True), nn.BatchNorm1d(33)
    smoothed = F.cross_entropy(x, torch.arange(8), torch.rand(33), label_smoothing=0.1)
    policy = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])  # noqa: E731
    kept = checkpoint(lambda x: (x @ x.T).sin(), x, use_reentrant=False, context_fn=policy)
    drawn = torch.native_dropout(norm(x), 0.5, True)[0].mul_(2)
    (x.cumprod(1).sum() + x.prod(1).sum() + smoothed + kept.sum() + drawn.square().sum()).backward()
    return bits([x.grad, norm.state_dict(), torch.get_rng_state()])


def test_checks_change_no_bits():
    with checked() as checks:
        result = other_formulas()
    assert (result, checks.take(), checks.coarsest) == (other_formulas(), [], torch.finfo(torch.float32).eps)


def test_hardware_that_is_played_by_a_dispatch_mode_lies_beneath_too():
    class Device(TorchDispatchMode):
        strikes = 1

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **kwargs or {})
            if func is torch.ops.aten.mm.default and self.strikes:
                self.strikes -= 1
                four_off(output, 0)
            return output

    with Device(), checked() as checks:
        repaired = work()
    assert (repaired, len(checks.take()), torch._C._len_torch_dispatch_stack()) == (work(), 1, 0)


def test_a_check_that_finds_no_memory_leaves_the_result_as_it_is():
    def no_memory(result, number):
        result.zero_()
        raise torch.OutOfMemoryError

    with hardware("index_add", no_memory, [1]), checked() as checks:
        total = torch.ones(4).index_add_(0, torch.arange(4), torch.ones(4))
    assert (total.tolist(), checks.too_large) == ([2.0] * 4, {"index_add"})
