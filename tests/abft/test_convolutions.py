import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from lightning_llmft import Fault, FaultInjector, LLMFTError, abft
from lightning_llmft.abft import layer
from lightning_llmft.abft.roofline import Roofline
from lightning_llmft.abft.tables import DTYPES
from tests.abft.passes import PRODUCTS, checked_pass, doubled
from tests.abft.test_thresholds import KINDS
from tests.support import bits, flip

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def network():
    layers = nn.Conv2d(3, 9, 3, stride=2, padding=1), nn.ReLU(), nn.Conv2d(9, 8, 3, padding=1, bias=False)
    return nn.Sequential(*layers).requires_grad_(False)


@st.composite
def convolutions(draw):
    axes, groups, stride = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 3])), draw(st.integers(1, 2))
    module = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        groups * draw(st.sampled_from([1, 2, 7])),
        groups * draw(st.sampled_from([1, 5, 15])),
        kernel_size=tuple(draw(st.integers(1, 3)) for _ in range(axes)),
        stride=stride,
        padding=draw(st.sampled_from([0, 1, 2, "valid", *["same"] * (stride == 1)])),
        dilation=draw(st.integers(1, 2)),
        groups=groups,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "zeros", "reflect"])),
    )
    shape = (
        *draw(st.sampled_from([(), (1,), (3,)])),
        module.in_channels,
        *(draw(st.integers(5, 9)) for _ in range(axes)),
    )
    x, dtype = KINDS[draw(st.sampled_from(list(KINDS)))](shape), draw(st.sampled_from(DTYPES))
    if axes == 2 and x.dim() == 4 and draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    return module.to(dtype), x.to(dtype)


@pytest.mark.parametrize("backend", ["compiled", "eager"], indirect=True)
def test_no_healthy_convolution_misses_its_checksums(backend):
    @settings(derandomize=True, max_examples=150, deadline=None, database=None)
    @given(convolutions())
    def holds(case):
        module, x = case
        expected, gradients, _ = checked_pass(module, x, checks=False)
        assert bits(checked_pass(module, x)) == bits((expected, gradients, []))
        with torch.no_grad(), abft.protect(module, "fused", verbose=False) as handle:
            error = 4 * torch.finfo(x.dtype).eps * float(x.abs().max() + 1)
            torch.testing.assert_close(module(x), expected, rtol=error, atol=4 * error)
        assert handle.detections == []

    holds()


LAYERS = {
    "plain": lambda: (nn.Conv2d(8, 12, 3, padding=1), torch.randn(2, 8, 7, 6)),
    "strided groups": lambda: (nn.Conv2d(8, 12, 3, stride=2, groups=2), torch.randn(2, 8, 7, 7)),
    "even filter": lambda: (nn.Conv1d(8, 12, 4, padding="same"), torch.randn(8, 20)),
    "patches of a video": lambda: (nn.Conv3d(3, 12, 2, stride=2), torch.randn(2, 3, 4, 4, 4)),
    "computed weight": lambda: (weight_norm(nn.Conv1d(8, 12, 3)), torch.randn(2, 8, 20)),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
def test_each_product_is_checked_in_training(kind, product, autocast):
    module, x = LAYERS[kind]()
    clean, struck = (checked_pass(module, x, faults, autocast, checks=False) for faults in ([], [doubled(product)]))
    assert bits(struck) != bits(clean)
    *results, mismatches = checked_pass(module, x, [doubled(product)], autocast)
    assert bits(results) == bits(list(struck[:2])) and [one.product for one in mismatches] == [product]


def test_the_unchecked_gradient_of_a_depthwise_filter_is_named():
    said, module = [], nn.Sequential(nn.Conv1d(4, 4, 3, groups=4))
    assert checked_pass(module, torch.randn(2, 4, 9), [doubled("input_grad", "0")], say=said.append)[2]
    assert "weight gradients of convolutions with one input channel" in said[0]


@pytest.mark.parametrize("scheme", ["global", "fused"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrong_output_is_repaired_at_any_position(scheme, dtype):
    model, x = network().to(dtype), torch.randn(2, 3, 13, 9, dtype=dtype)
    with abft.protect(model, scheme, verbose=False) as handle:
        expected = model(x)
        elements = range(0, expected.numel(), 13)
        for element in elements:
            fault = Fault(step=0, site="matmul", module="2", element=element, corruption=lambda values, _: values + 1)
            with FaultInjector([fault]).inference(model):
                assert torch.equal(model(x), expected)
    assert [(one.layer, one.scheme, one.repaired) for one in handle.detections] == [("2", scheme, True)] * len(elements)


@pytest.mark.parametrize("scheme", ["global", "fused"])
def test_a_filter_that_changed_in_memory_is_named_and_a_loaded_one_is_not(scheme):
    model, x = network(), torch.randn(1, 3, 8, 8)
    abft.protect(model, scheme)
    model(x)
    model.load_state_dict(network().state_dict())
    torch.testing.assert_close(model(x), copy.deepcopy(model)(x))
    flip(model[2].weight, 30, 4)
    with pytest.raises(LLMFTError, match=r"^2\.weight has changed in memory"):
        model(x)


@pytest.mark.parametrize(("ridge", "timed"), [(1e-3, 0), (1e6, 2)])
def test_auto_replaces_the_librarys_convolution_only_after_timing_it(ridge, timed, monkeypatch):
    monkeypatch.setattr(layer, "measure_roofline", lambda *_: Roofline(ridge, 1))
    handle = abft.protect(model := network())
    model(torch.randn(1, 3, 8, 8))
    assert len(handle._shared.timed) == timed


@pytest.mark.parametrize("scheme", ["global", "fused"])
def test_a_wrong_input_gets_the_librarys_error_and_an_infinite_one_is_no_fault(scheme):
    handle = abft.protect(model := nn.Conv2d(3, 4, 3).requires_grad_(False), scheme)
    for shape in ((1, 2, 8, 8), (1, 3, 2, 2)):
        with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
            model(torch.randn(shape))
    x = torch.randn(2, 3, 8, 8)
    x[0, 0, 0, 0], x[1, 2, 7, 7] = torch.inf, torch.nan
    assert model(torch.randn(0, 3, 8, 8)).shape == (0, 4, 6, 6) and model(x)[:, :, 3, 3].isfinite().all()
    assert handle.detections == []


def test_a_model_that_is_one_convolution_can_be_struck():
    model, x = nn.Conv1d(2, 2, 3), torch.randn(1, 2, 5)
    with FaultInjector([Fault(step=1, site="matmul", bits=30)]).inference(model):
        first, second, third = (model(x) for _ in range(3))
    assert bits(first) == bits(third) != bits(second)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_transposed_convolution_is_listed_as_unchecked():
    handle = abft.protect(model := nn.Sequential(nn.Conv1d(2, 2, 1), nn.ConvTranspose1d(2, 2, 1)))
    model(torch.randn(1, 2, 5))
    assert handle.unchecked == {"1": 0.5}


def test_a_filter_that_masks_itself_is_no_fault(capsys):
    class Masked(nn.Conv2d):
        def forward(self, x):
            self.weight.data[:, :, 2] = 0
            return super().forward(x)

    handle, x = abft.protect(model := Masked(2, 2, 3)), torch.randn(1, 2, 5, 5)
    with FaultInjector([Fault(step=1, site="matmul", bits=30)]).inference(model):
        assert torch.equal(model(x), model(x))
    assert len(handle.detections) == 1 and capsys.readouterr().err.count("flip in the stored weights goes unseen") == 1


def test_a_convolution_that_is_never_called_does_not_count_as_covered(capsys):
    class Mixer(nn.Sequential):
        def forward(self, x):
            return self[0](x * self[1].weight.sum())

    abft.protect(model := Mixer(nn.Linear(4, 4), nn.Conv1d(4, 4, 2, groups=4)))
    model(torch.randn(3, 4))
    assert "cover 1 layer, " in (said := capsys.readouterr().err) and "Unchecked: 1." in said


@pytest.mark.parametrize("kind", ["normal", "positive", "constant"])
@pytest.mark.parametrize("filters", [{"kernel_size": 16, "stride": 16}, {"kernel_size": 3}], ids=["patches", "dense"])
def test_a_weight_gradient_of_many_terms_is_still_checked(filters, kind):
    module, x = nn.Conv2d(3, 4, **filters), KINDS[kind]((32, 3, 128, 128))
    assert checked_pass(module, x)[2] == []
    assert [one.product for one in checked_pass(module, x, [doubled("weight_grad")])[2]] == ["weight_grad"]
