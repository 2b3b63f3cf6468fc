"""One device's work and checks, in this process."""

import math
import time
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from benchmarks.bad_device.noise import NOISES
from lightning_llmft.faults.erring import erring
from lightning_llmft.faults.fault import SHAPES
from lightning_llmft.pytorch.bits import words
from lightning_llmft.pytorch.operators import intercept
from lightning_llmft.screen import identities, work
from lightning_llmft.screen.formats import formats_of
from lightning_llmft.screen.messages import Order
from lightning_llmft.screen.outcome import Device
from lightning_llmft.screen.repeats import Repeats
from lightning_llmft.screen.rounds import rounds
from lightning_llmft.screen.worker import examine

CPU = torch.device("cpu")
FORMATS = {one.name: one for one in formats_of(CPU)}
WIDE = ["fp32", "bf16", "fp16"]
# Enough for each piece of work to have its turn.
ONE_TURN = 1400


@contextmanager
def hardware(layer):
    stop = intercept(layer, as_hardware=True)
    try:
        yield
    finally:
        stop()


def changing(name, change, every=1):
    """Hardware that changes the first result of each n-th execution of the operators whose names end so."""
    calls = Counter()

    def layer(operator, args, kwargs, execute):
        output = execute()
        if operator.name.endswith(name) and (results := operator.results(output, args, kwargs)):
            calls[name] += 1
            if calls[name] % every == 0:
                change(results[0], calls[name])
        return output

    return hardware(layer)


def inputs(format, seed=0):
    return work.Inputs(CPU, FORMATS[format], work.sizes_for(CPU), seed)


def repeated(piece, format):
    repeats = Repeats(CPU, FORMATS[format])
    with repeats.checking():
        piece(inputs(format))
    return repeats


def examined(seconds=600.0):
    device = Device("cpu")
    order = Order(device="cpu", seed=0, stop_at=time.monotonic() + seconds)
    examine(order, lambda kind, **fields: device.hear({"kind": kind} | fields))
    return device


@pytest.mark.parametrize("format", WIDE)
def test_a_noisy_device_does_all_of_training_without_a_finding(format):
    seen = Counter()

    def count(operator, args, kwargs, execute):
        seen[operator.name] += 1
        return execute()

    with hardware(NOISES["all passes"](0)), hardware(count):
        done = list(rounds(CPU, [FORMATS[format]], 0, ONE_TURN))
    assert [one.proof or one.doubt for one in done] == [None] * len(done)
    for name in ("mm", "bmm", "index_add", "native_layer_norm_backward", "embedding_dense_backward", "addcdiv"):
        assert seen[name] >= 3
    assert 0 < sum(sum(one.executions.values()) for one in done) <= seen.total()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_the_first_error_in_any_format_is_proof(format, shape):
    with erring(0.005, shape=shape, dtype=format.dtype, seed=1) as struck:
        *_, last = rounds(CPU, [format], 0)
    assert last.proof.check == "repeat"
    assert last.proof.call.operator.name == struck[0].operator
    assert int((words(last.proof.call.wrong) != words(last.proof.call.right)).sum()) == struck[0].elements
    assert last.proof.call.has_majority


def test_an_error_in_the_update_comes_with_the_inputs_as_they_were():
    with changing("addcdiv", lambda result, _: result[:4].mul_(2), every=3):
        call = repeated(work.feed_forward, "fp32").proof.call
    assert torch.equal(call.operator.overload(*call.args, **call.kwargs), call.right)


@pytest.mark.parametrize("format", WIDE)
@pytest.mark.parametrize("name", ["_backward", "index_add"])
def test_an_operator_that_may_be_noisy_cannot_teach_its_noise(name, format):
    """Every execution is off by another amount, in every element."""
    piece = work.bare_attention if name == "_backward" else work.experts
    with changing(name, lambda result, count: result.mul_(1 + 0.1 * (count % 4))):
        assert name in repeated(piece, format).proof.text


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_no_noise(value):
    with changing("_backward", lambda result, _: result[0, 0, 0, :1].fill_(value), every=5):
        assert "1 element wrong" in repeated(work.bare_attention, "fp16").proof.text


def test_a_last_bit_in_an_operator_that_should_repeat_is_neither_good_nor_bad():
    with changing("silu", lambda result, _: words(result)[0, :1].bitwise_xor_(1), every=2):
        device = examined(seconds=0)
    assert device.verdict == "unknown"
    assert "silu" in device.reason and "bit for bit" in device.reason


@pytest.mark.parametrize("format", FORMATS)
def test_an_exact_product_shows_a_fault_that_repeats_exactly(format):
    with erring(1.0, family="product", repeats_exactly=True):
        *_, last = rounds(CPU, [FORMATS[format]], 0)
    assert (last.proof.check, last.piece) == ("identity", "exact product")
    call = last.proof.call
    assert torch.equal(call.operator.overload(*call.args, **call.kwargs), call.right)


@pytest.mark.parametrize("format", WIDE)
@pytest.mark.parametrize(
    ("piece", "name"),
    [
        (identities.exact_sums, "sum"),
        (identities.exact_sums, "index_add"),
        (identities.attention_sums, "attention_for_cpu"),
        (identities.attention_sums, "attention_for_cpu_backward"),
        (identities.norm_sums, "native_layer_norm"),
        (identities.norm_sums, "native_layer_norm_backward"),
    ],
)
def test_identities_hold_until_their_operator_is_wrong(piece, name, format):
    assert identities.first_broken(piece(inputs(format)), FORMATS[format]) is None
    with changing(name, lambda result, _: result.add_(1)):
        claims = piece(inputs(format))
    assert identities.first_broken(claims, FORMATS[format]).check == "identity"


def test_digests_ignore_noise_and_show_a_last_bit():
    def digests(seed=0):
        return [one.digest for one in rounds(CPU, [FORMATS["bf16"]], seed, 500, takes_digests=True)]

    usual = digests()
    with hardware(NOISES["all passes"](0)):
        assert digests() == usual
    assert not set(digests(seed=1)) & set(usual)
    with changing("silu", lambda result, _: words(result)[0, :1].bitwise_xor_(1)):
        assert digests()[0] != usual[0]


def test_a_wrong_result_is_proof_even_if_the_work_then_fails():
    def divide_by_a_result(inputs):
        return 1 / float(inputs.normal(1).exp())

    with changing("exp", lambda result, count: result.mul_(count > 1)):
        assert "exp" in repeated(divide_by_a_result, "fp32").proof.text


def test_too_little_work_is_not_good():
    device = examined(seconds=0)
    assert (device.verdict, device.is_done) == ("unknown", True)
    assert "too little" in device.reason


@pytest.mark.parametrize(
    ("error", "reason"),
    [(torch.OutOfMemoryError("no room"), "ran out of memory"), (RuntimeError("CUDA error: ECC\nHints"), "error: ECC)")],
)
@pytest.mark.parametrize("name", ["silu_backward", "_int_mm"])
def test_a_device_that_fails_is_unknown(name, error, reason):
    def fail(operator, args, kwargs, execute):
        if operator.name == name:
            raise error
        return execute()

    with hardware(fail):
        device = examined()
    assert device.verdict == "unknown"
    assert reason in device.reason
