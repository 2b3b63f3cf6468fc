"""The bounds hold for PyTorch's own updates, and a wrong element breaks them."""

import re
import warnings
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from lightning_llmft import LLMFTWarning
from lightning_llmft.measure import scan
from lightning_llmft.measure.update import bounds, bounds_native, bounds_triton
from lightning_llmft.measure.update.bounds_native import ADDRESS, GRADIENT, STEP, STEPS_DONE, WEIGHT
from lightning_llmft.measure.update.bounds_reference import Settings
from tests.measure.test_scan_triton import in_a_process
from tests.measure.updates import SETTINGS, Training

each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


@pytest.fixture(params=["native", "reference"])
def back_end(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(bounds_native, "library", lambda: None)


@each_setting
def test_healthy_updates_are_within_their_bounds(settings, back_end):
    training = Training(**settings)
    for scale in (1, 1, 0, 1e-20, 1e-35, 1e4, 1, 1e19, 1, torch.nan, 1):
        training.step(scale)


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("name", ["plain", "penalty"])
def test_moments_that_fade_to_nothing(name, flushes):
    training = Training([(300,)], **SETTINGS[name] | {"betas": (0.5, 0.6)})
    torch.set_flush_denormal(flushes)
    try:
        for step in range(220):
            training.step(float(step < 3))
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("name", ["plain", "fused", "amsgrad"])
def test_a_wrong_element_is_found_whatever_its_size(name, back_end):
    training = Training([(40_000,), (32, 48)], **SETTINGS[name])
    for _ in range(8):
        training.step()
    found = [training.finds(tensor, bit) for tensor in training.written for bit in (22, 23, 26, 30, 31)]
    assert np.mean(found) > 0.95


def test_fused_updates_in_bfloat16():
    training = Training([(4096,)], **SETTINGS["bfloat16"])
    for _ in range(8):
        training.step()
    assert np.mean([training.finds(tensor, bit) for tensor in training.written for bit in range(22, 32)]) > 0.9


def check_loss_scaling(training):
    for overflow in (0.0, 1.0, 0.0):
        training.optimizer.grad_scale, training.optimizer.found_inf = torch.tensor(1000.0), torch.tensor(overflow)
        training.step(1000.0)
    assert training.finds(training.written[0], 24)


def test_a_fused_update_unscales_and_skips(back_end):
    check_loss_scaling(Training([(999,)], fused=True))


def test_threads_have_no_say():
    training, threads = Training([(200_000,), (70_000,)]), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        training.step()
        assert training.finds(training.written[0], 30)
    finally:
        torch.set_num_threads(threads)


def test_a_gradient_of_another_layout_is_left_out():
    training = Training([(4, 6)])
    training.backward()
    training.model[0].grad = training.model[0].grad.T.contiguous().T
    with pytest.raises(AssertionError):
        training.update()
    assert list(map(id, training.prediction.left_out)) == [id(training.model[0])]


def test_memory_that_is_freed_after_the_update_is_not_read():
    training = Training([(1 << 20,)])
    training.step()
    training.model[0].untyped_storage().resize_(0)
    assert not training.wrong()


def inputs(training):
    roles = training.prediction._roles | {GRADIENT: [weight.grad for weight in training.model]}
    settings = Settings(1e-3, 0.9, 0.999, 1e-8, 0.01, 0.02, -1.0, 2.0, 0.0, 1.0, 0.0)
    return roles, np.zeros(len(roles[WEIGHT]), np.int64), [settings]


def assert_like_reference(found, roles, groups, settings):
    """A back end may round in its own way, which moves a bound past a rank now and then."""
    expected = torch.cat([one for _, one in bounds.ReferenceBounds(roles, groups, settings)._bounds.values()]).numpy()
    assert (np.abs(found - expected) <= 2 + 0.1 * np.diff(expected)).all()


def test_the_native_bounds_are_the_references():
    training = Training([(70_001,), (33,)], amsgrad=True)
    training.step()
    roles, groups, settings = inputs(training)
    table, summary = bounds_native.list_updates(roles, groups, None)
    assert_like_reference(bounds_native.predict(table, summary.chunks, np.array(settings)), roles, groups, settings)


def check_kernels():
    warnings.simplefilter("error", LLMFTWarning)
    scan.on_host = lambda _: False
    for name in ("bfloat16", "tensors", "no momentum", "penalty"):
        training = Training([(33_000 if name == "penalty" else 1040,), (0, 3), (1,)], **SETTINGS[name])
        for scale in (1, 0, 1):
            training.step(scale)
        assert isinstance(training.prediction._bounds._bounds[0], torch.Tensor)
        assert all(training.finds(tensor, 27) for tensor in training.written[::4])
    roles, groups, settings = inputs(training)
    table, summary = bounds_native.list_updates(roles, groups, None)
    # As on a GPU, where a fused update keeps its counters.
    table[:, STEPS_DONE], table[:, ADDRESS + STEP] = 0, [step.data_ptr() for step in roles[STEP]]
    found = bounds_triton.predict(table, summary.chunks, settings, torch.device("cpu"))
    assert_like_reference(found.numpy(), roles, groups, settings)
    training.step(torch.nan)
    check_loss_scaling(Training([(64,)], fused=True))


def compile_for(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from lightning_llmft.measure.update.bounds_kernels import compare_chunks, predict_chunks

    for kernel, types in ((predict_chunks, ["*i64", "*fp64", "*i32"]), (compare_chunks, ["*i64", "*i32", "*i32"])):
        for sort in (0, bounds_native.IS_BFLOAT16 | bounds_native.HAS_LARGEST, bounds_native.IS_UNALIGNED):
            signature = dict(zip(kernel.arg_names, [*types, "i32", "constexpr"], strict=True))
            source = triton.compiler.ASTSource(kernel, signature, {"OWN_SORT": sort})
            code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"]
            assert ("ld.global.v4.b32" in code) == (sort != bounds_native.IS_UNALIGNED)
            # PyTorch's kernels keep subnormal numbers.
            assert not re.search(r"(add|mul|fma|div|sqrt|min|max)\S*\.ftz\.f32", code)


@needs_triton
@pytest.mark.slow
def test_in_the_interpreter():
    in_a_process("from tests.measure.test_update_bounds import *; check_kernels()", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.slow
def test_it_builds_for_sm_80_and_sm_90():
    call = "from tests.measure.test_update_bounds import *; compile_for(80); compile_for(90)"
    in_a_process(call, TRITON_INTERPRET="0")
