import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lightning_llmft import ConfigurationError, Fault, FaultInjector, LLMFTError, LLMFTWarning, UnrecoverableFault, abft
from lightning_llmft.abft import cpu, layer
from lightning_llmft.abft.roofline import Roofline
from lightning_llmft.cli.main import main
from lightning_llmft.finetune.tiny import tiny_model
from tests.support import bits, flip

PROMPT = torch.arange(40).view(2, 20)


@pytest.fixture(autouse=True)
def _fixed_roofline(monkeypatch):
    monkeypatch.setattr(layer, "measure_roofline", lambda *_: Roofline(40e9, 10e9))
    torch.manual_seed(0)


def generate(model, **options):
    torch.manual_seed(0)
    output = model.generate(PROMPT, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **options)
    return bits([output.sequences, *output.logits])


def mlp():
    return nn.Sequential(nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 8, bias=False)).requires_grad_(False)


def struck(**fields):
    return FaultInjector([Fault(site="matmul", **{"step": 0, "bits": "top_exponent"} | fields)])


@pytest.mark.parametrize("name", ["tiny", "tiny-llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_global_keeps_every_bit_and_leaves_no_trace(name, dtype, backend):
    model = tiny_model(name).to(dtype).eval()
    expected, keys, attributes = generate(model), list(model.state_dict()), [set(vars(one)) for one in model.modules()]
    handle = abft.protect(model, "global")
    assert generate(model) == expected and handle.detections == []
    assert list(model.state_dict()) == keys
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name == "tiny")
    assert generate(copy.deepcopy(model)) == generate(pickle.loads(pickle.dumps(model))) == expected
    handle.remove()
    assert [set(vars(one)) for one in model.modules()] == attributes


@pytest.mark.parametrize("name", ["tiny", "tiny-llama"])
@pytest.mark.parametrize("scheme", ["global", "fused", "auto"])
@pytest.mark.parametrize("step", [0, 3], ids=["prefill", "decode"])
def test_a_fault_during_generate_is_repaired(name, scheme, step):
    model, fault = tiny_model(name).eval(), {"step": step, "module": "*.0.mlp", "count": 50}
    with struck(**fault).inference(model):
        damaged = generate(model)
    assert damaged != generate(model)
    with abft.protect(model, scheme) as handle:
        expected = generate(model)
        with struck(**fault).inference(model) as injector:
            assert generate(model) == expected
    used = "fused" if step and scheme != "global" else "global"
    assert [(one.layer, one.scheme, one.repaired) for one in handle.detections] == [
        (injector.flips[0].target, used, True)
    ]


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize("step", [0, 3])
def test_as_on_a_gpu_the_pass_is_judged_at_its_end_and_runs_again(options, step, monkeypatch):
    monkeypatch.setattr(cpu, "library", lambda: None)
    model = tiny_model("tiny").train()  # with dropout
    expected, handle = generate(model, **options), abft.protect(model)
    handle._defers, waits = True, []
    monkeypatch.setattr(layer, "_largest", lambda excess: waits.append(1) or float(excess.max()))
    assert generate(model, **options) == expected and not waits
    with struck(step=step, module="*.1.mlp.c_fc").inference(model):
        assert generate(model, **options) == expected
    assert [(one.layer, one.repaired) for one in handle.detections] == [("transformer.h.1.mlp.c_fc", True)]


@pytest.mark.parametrize("scheme", ["global", "fused"])
@pytest.mark.parametrize("name", ["0.weight", "0.bias"])
@pytest.mark.parametrize("bit", [22, 30])
def test_a_weight_that_changed_in_memory_is_named(scheme, name, bit):
    model, x = mlp(), torch.randn(2, 16)
    handle = abft.protect(model, scheme)
    flip(model.get_parameter(name), bit, 3)
    with pytest.raises(LLMFTError, match=f"^{name} has changed in memory"):
        model(x)
    handle.refresh()
    model(x)
    assert [one.repaired for one in handle.detections] == [False]


@pytest.mark.parametrize("scheme", ["global", "fused"])
def test_changes_that_pytorch_knows_of_are_followed(scheme):
    model, x = mlp(), torch.randn(2, 16)
    handle = abft.protect(model, scheme)
    for change in (
        lambda: model.load_state_dict(mlp().state_dict()),
        lambda: model[0].bias.add_(1),
        lambda: setattr(model[2], "weight", nn.Parameter(torch.randn(8, 40))),
        lambda: model.to(torch.bfloat16),
        lambda: model.double().float(),
    ):
        model(x.to(model[0].weight.dtype))
        change()
        rows = x.to(model[0].weight.dtype)
        torch.testing.assert_close(model(rows), copy.deepcopy(model)(rows))
    with torch.autocast("cpu"):
        assert torch.equal(model(x), copy.deepcopy(model)(x))
    assert handle.detections == []


@pytest.mark.parametrize("scheme", ["global", "fused"])
def test_a_stuck_fault_stops(scheme):
    model = mlp()
    with abft.protect(model, scheme), struck(kind="permanent", module="2").inference(model):  # noqa: SIM117
        with pytest.raises(UnrecoverableFault, match="product of 2 was wrong in 4 attempts"):
            model(torch.randn(2, 16))


def test_a_small_mismatch_that_repeats_warns_once():
    model, x = mlp(), torch.randn(2, 16)
    handle = abft.protect(model)
    with struck(kind="permanent", module="0", corruption=lambda values, _: values + 1e-3, bits="exponent").inference(
        model
    ):
        with pytest.warns(LLMFTWarning, match="every time"):
            model(x)
        model(x)
    assert len(handle.detections) == 1


def test_a_flip_in_the_checksums_themselves_is_no_wrong_weight():
    model, x = mlp(), torch.randn(2, 16)
    expected, handle = model(x), abft.protect(model, "global")
    flip(handle._layers[0]._by_dtype[torch.float32].tabulated.tables.sums, 25)
    assert torch.equal(model(x), expected) and len(handle.detections) == 1


def test_an_overflow_of_fp16_is_no_fault():
    model = nn.Linear(64, 4).half()
    nn.init.constant_(model.weight, 100)
    handle = abft.protect(model)
    assert model(torch.full((1, 64), 100.0).half()).isinf().all() and handle.detections == []


@pytest.mark.parametrize("scheme", ["global", "fused"])
@pytest.mark.parametrize(
    "x", [torch.randn(16), torch.randn(0, 16), torch.randn(16, 3, 2).permute(2, 1, 0), torch.ones(1).expand(3, 16)]
)
def test_any_shape_of_input(scheme, x):
    model = mlp()
    expected, handle = model(x), abft.protect(model, scheme)
    torch.testing.assert_close(model(x), expected)
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 15))
    assert handle.detections == []


def test_gradients_keep_their_bits_under_any_scheme():
    model, x = mlp().requires_grad_(), torch.randn(2, 16)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    abft.protect(model, "fused")
    assert bits(torch.autograd.grad(model(x).sum(), list(model.parameters()))) == bits(expected)


def test_auto_chooses_for_each_shape_by_intensity():
    model = nn.Linear(256, 256).requires_grad_(False)
    handle = abft.protect(model)
    for rows in (1, 2, 6, 100):
        model(torch.randn(rows, 256))
    # The ridge is at 4, and the intensity about half the rows. Only the close call is timed.
    assert [handle._layers[0].schemes[rows] for rows in (1, 2, 100)] == ["fused", "fused", "global"]
    assert [shape[0] for shape in handle._shared.timed] == [6]


@pytest.mark.parametrize("faster", ["global", "fused"])
def test_tuning_keeps_the_faster(faster, monkeypatch):
    seconds = iter([1, 2] if faster == "global" else [2, 1])
    monkeypatch.setattr(layer, "fastest", lambda run, _: (run(), next(seconds))[1])
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    handle = abft.protect(model, tune=True)
    model(torch.randn(1, 8))
    assert [one.schemes for one in handle._layers] == [{1: faster}] * 2


def test_what_is_left_unchecked_is_listed_with_its_share(capsys):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.checked, self.normed = nn.Linear(8, 16), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
            self.experts = nn.ParameterList([torch.randn(8, 8)])

        def forward(self, x):
            return self.checked(self.normed(x) @ self.experts[0])

    model = Mixed()
    handle = abft.protect(model)
    model(torch.randn(3, 8))
    assert sorted(handle.unchecked.values()) == [0.25, 0.25] and "experts" in handle.unchecked
    assert "1 layer, with 50.0%" in (said := capsys.readouterr().err) and "normed" in said


@torch.no_grad()
def test_pytorchs_own_attention_keeps_its_fast_path():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 4)).eval()
    x = torch.randn(2, 5, 16)
    expected, handle = model(x), abft.protect(model, "global")
    assert torch.equal(model(x), expected) and sum(handle.unchecked.values()) > 0.9


def test_a_model_that_is_compiled_afterwards_stays_checked():
    model, x = mlp(), torch.randn(2, 16)
    handle, compiled = abft.protect(model), torch.compile(model, backend="eager")
    compiled(x)
    flip(model[0].weight, 30)
    with pytest.raises(LLMFTError, match=r"0\.weight"):
        compiled(x)
    assert len(handle.detections) == 1


def test_without_a_compiler_it_says_so_and_uses_global(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(cpu, "library", cpu.functools.cache(cpu.library.__wrapped__))
    model, x = mlp(), torch.randn(2, 16)
    expected = model(x)
    with pytest.warns(LLMFTWarning, match="could not be built.*`global`"):
        handle = abft.protect(model, "fused")
    with struck().inference(model):
        assert torch.equal(model(x), expected)
    assert [one.scheme for one in handle.detections] == ["global"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: abft.protect(mlp(), "fuse"), "did you mean 'fused'"),
        (lambda: abft.protect("gpt2"), "must be a module"),
        (lambda: abft.protect(nn.ReLU()), "no nn.Linear"),
        (lambda: [abft.protect(model) for model in [mlp()] * 2], "checked already"),
        (lambda: FaultInjector([Fault(step=0, site="update")]).inference(mlp()).__enter__(), "needs training"),
    ],
)
def test_a_mistake(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


def test_the_profile_command(capsys, monkeypatch):
    monkeypatch.setattr("lightning_llmft.abft.survey._SECONDS_A_KIND", 0)
    assert main(["abft", "profile", "tiny-llama", "--tokens=40", "--device=cpu"]) == 0
    prefill, decode = (
        next(line.split() for line in part.splitlines() if "up_proj" in line)
        for part in capsys.readouterr().out.split("Decode")
    )
    assert (prefill[2], prefill[7:9], decode[2], decode[7:9]) == ("40", ["10.3", "global"], "1", ["0.489", "fused"])
    assert Path("runs/abft/version_0/roofline.png").read_bytes().startswith(b"\x89PNG")
    assert (
        main(["abft", "profile", "tiny", "--tokens=512"]) == main(["abft", "profile", "tiny", "--device=abacus"]) == 2
    )


@torch.no_grad()
def test_a_copy_can_be_protected_and_its_weight_narrowed():
    abft.protect(model := nn.Sequential(nn.Linear(16, 4096)))
    handle, x = abft.protect(twin := copy.deepcopy(model), "fused"), torch.randn(2, 16)
    expected = twin(x)[:, :100]
    twin[0].weight.data, twin[0].bias.data = twin[0].weight.data[:100], twin[0].bias.data[:100]
    torch.testing.assert_close(twin(x), expected)
    assert not handle.detections


def test_a_pruned_bias_is_not_taken_for_none():
    model, x = mlp(), torch.randn(2, 16)
    prune.l1_unstructured(model[0], "bias", 0.5)
    expected, handle = model(x), abft.protect(model, "global")
    assert torch.equal(model(x), expected) and not handle.detections and "0" in handle.unchecked


def test_running_statistics_beside_frozen_attention_update_once():
    encoder = nn.TransformerEncoderLayer(16, 2, 32).eval()
    abft.protect(model := nn.Sequential(encoder, nn.Linear(16, 4), nn.BatchNorm1d(4)))
    model(torch.randn(5, 16))
    assert model[2].num_batches_tracked == 1


def test_a_fused_optimizers_step_is_no_fault_and_refresh_takes_in_a_new_layer():
    model, x = mlp().requires_grad_(), torch.randn(2, 16)
    handle, optimizer = abft.protect(model), torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    assert not handle.detections
    model.append(nn.Linear(model(x).shape[1], 3))
    handle.refresh()
    with FaultInjector([Fault(step=0, site="matmul", module=str(len(model) - 1), bits=30)]).inference(model):
        model(x)
    assert len(handle.detections) == 1


def test_the_callback_can_be_imported_from_here_too():
    from lightning_llmft import MatmulChecker
    from lightning_llmft.abft import MatmulChecker as FromHere

    assert FromHere is MatmulChecker


@pytest.mark.parametrize("scheme", ["global", "fused"])
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_one_bias_for_all_outputs(scheme, shape):
    model, x = nn.Linear(8, 64).requires_grad_(False), torch.randn(3, 8)
    model.bias = nn.Parameter(torch.arange(1.0, 65)[:1].view(shape), requires_grad=False)
    expected, handle = model(x), abft.protect(model, scheme)
    with struck().inference(model):
        assert torch.equal(model(x), expected)
    assert [one.repaired for one in handle.detections] == [True]
