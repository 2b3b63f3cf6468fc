"""Evidence of every kind of operator runs again, with its inputs and without."""

import json
import math
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from lightning_llmft.cli.main import main
from lightning_llmft.evidence import files, record
from lightning_llmft.evidence import replay as replaying
from lightning_llmft.evidence.record import Case, operator_case
from lightning_llmft.evidence.replay import replay
from lightning_llmft.faults.erring import erring
from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.pytorch.operators import described, intercept
from tests.support import bits

CPU, BRIEFLY = torch.device("cpu"), 1e-9


def spoilt(result):
    wrong = result.clone(memory_format=torch.contiguous_format)
    wrong.view(-1)[-4:] = wrong.view(-1)[-4:] * 2 + 1
    return wrong


def cases_of(work):
    """One for each operator that ``work`` runs, as if its last elements had been wrong."""
    cases = {}

    def layer(operator, args, kwargs, execute):
        before = [one.clone() for one in operator.targets(args, kwargs)]
        output = execute()
        if (results := operator.results(output, args, kwargs)) and operator.overload not in cases:
            given = [before[0], *args[1:]] if before else args
            cases[operator.overload] = operator_case(operator, given, kwargs, spoilt(results[0]), results[0])
        return output

    stop = intercept(layer)
    try:
        work()
    finally:
        stop()
    return {
        str(overload): files.read(files.write(case, Path("found"), overload.__name__))
        for overload, case in cases.items()
    }


def training_step(family, dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, vocab_size=64, **sizes)
    torch.manual_seed(0)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config).to(dtype), torch.randint(64, (2, 16))
    return lambda: model(tokens, labels=tokens).loss.backward()


@pytest.mark.parametrize(("family", "dtype"), [("mixtral", torch.float32), ("gpt2", torch.bfloat16)])
def test_each_operator_of_a_model_passes_on_a_good_device_and_fails_on_a_bad_one(family, dtype):
    cases = cases_of(training_step(family, dtype))
    assert len(cases) > 15
    for name, case in cases.items():
        for form in (case, Case(case.record, {})):
            finding = replay(form, CPU, BRIEFLY)
            assert (finding.verdict, bool(finding.limits)) == ("good", form is not case), (name, finding)
        with erring(0.2, shape="run"):
            assert replay(case, CPU, 20).verdict == "bad", name


def product_case(rows=32, **options):
    torch.manual_seed(0)
    left, right = torch.randn(rows, 16), torch.randn(rows, 16).T
    operator, result = described(torch.ops.aten.mm.default), left @ right
    return operator_case(operator, (left, right), {}, spoilt(result), result, **options), left, right


@contextmanager
def always(change, name="silu"):
    def layer(operator, args, kwargs, execute):
        return change(execute()) if operator.name == name else execute()

    stop = intercept(layer, as_hardware=True)
    try:
        yield
    finally:
        stop()


def test_a_fault_that_comes_every_time_is_known_by_its_bits():
    torch.manual_seed(0)
    values = torch.randn(8, 8)
    case = operator_case(
        described(torch.ops.aten.silu.default), (values,), {}, spoilt(right := nn.functional.silu(values)), right
    )
    with always(spoilt):
        assert replay(case, CPU, BRIEFLY)[:2] == ("bad", "it gave the very wrong values of the evidence, in 4 elements")
    with always(lambda result: result * 2):
        assert replay(case, CPU, BRIEFLY).verdict == "unknown"
    with always(lambda result: result * (1 + 2**-9)):  # as another kernel might round
        assert replay(case, CPU, BRIEFLY).verdict == "good"


def test_a_large_product_keeps_the_rows_and_columns_that_went_wrong(monkeypatch):
    monkeypatch.setattr(record, "MOST_BYTES", 10_000)
    case, left, right = product_case(rows=600)
    path = files.write(case, Path("found"), "large")
    assert sum(tensor.nbytes for tensor in case.tensors.values()) <= 10_000
    seen = []
    stop = intercept(lambda one, args, _, execute: (seen.append((one.name, args)), execute())[1], as_hardware=True)
    try:
        finding = replay(files.read(path), CPU, BRIEFLY)
    finally:
        stop()
    assert finding.verdict == "good" and "no room for all of self, mat2" in finding.limits[0]
    again = next(args for name, args in seen if name == "mm")
    assert again[1].stride() == right.stride()
    assert bits([again[0][-1], again[1][:, -4:]]) == bits([left[-1], right[:, -4:]])


def test_an_operator_that_writes_to_its_input_is_kept_as_it_was_called():
    torch.manual_seed(0)
    total, terms, seen = torch.randn(64, 8), torch.randn(64, 8), []
    before, checks = total.clone(), OperatorChecks(nn.Identity())
    checks.is_allowed = checks.is_on = checks.repairs = True
    checks.witness = lambda sighting: seen.append(sighting.args[0].clone())
    first = iter([spoilt])
    with always(lambda result: result.copy_(next(first, lambda same: same)(result)), "add"):
        checks.attach()
        total.add_(terms)
        checks.detach()
    assert bits([*seen, total]) == bits([before, before + terms])


def test_attention_of_another_kind_of_device_is_replaced_by_this_ones(monkeypatch):
    query, key = torch.randn(1, 4, 8, 16, requires_grad=True), torch.randn(1, 2, 8, 16, requires_grad=True)
    if torch._fused_sdp_choice(query, key, key, enable_gqa=True) == int(nn.attention.SDPBackend.MATH):
        key = query  # torch 2.7 has no CPU kernel for grouped queries
    attend = nn.functional.scaled_dot_product_attention
    cases = cases_of(lambda: attend(query, key, key, is_causal=True, enable_gqa=True).sum().backward())
    monkeypatch.setattr(replaying, "_has_kernel", lambda *_: False)
    attention = [case for name, case in cases.items() if "attention" in name]
    assert len(attention) == 2
    for case in attention:
        finding = replay(case, CPU, BRIEFLY)
        assert finding.verdict == "good" and "its own attention" in finding.limits[0]
        with erring(0.2, family="attention"):
            assert replay(case, CPU, 20).verdict == "bad"


@pytest.fixture
def saved():
    return files.write(product_case()[0], Path("run", files.FOLDER_NAME), "step1-rank0")


def test_either_file_is_enough(saved, capsys):
    for source, note in ((saved.with_suffix(".safetensors"), False), (saved, True)):
        assert main(["replay", shutil.copy(source, f"alone{note}{source.suffix}"), "--seconds", "0.01"]) == 0
        assert ("random ones of the same shapes" in capsys.readouterr().out) == note


def edit(**changes):
    def change(path):
        document = json.loads(path.read_text())
        for key, value in changes.items():
            *owners, name = key.split("__")
            place = document
            for owner in owners:
                place = place[owner]
            place[name] = value
        path.with_suffix(".safetensors").unlink()
        path.write_text(json.dumps(document))
        return path

    return change


def cut(path):
    path = path.with_suffix(".safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    return path


def weights(path):
    save_file({"weight": torch.ones(2)}, path := path.with_name("model.safetensors"))
    return path


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (cut, "cut short"),
        (weights, "is no lightning-llmft evidence"),
        (lambda path: path.parents[1], "Name one evidence file, such as _llmft-evidence/step1"),
        (lambda path: path.with_name("other.json"), "No such file"),
        (edit(version=2), "Upgrade"),
        (edit(kind="bad"), "is damaged: `kind`"),
        (edit(call__operator="aten::save"), "none of the operators that are checked"),
        (edit(call__operator="os::system"), "has no operator"),
        (edit(call__operator="flash_attn::_flash_attn_forward"), "Install flash_attn"),
        (edit(call__arguments__self__dtype="load"), "knows no 'load'"),
        (edit(call__arguments__self__shape=[1 << 30, 1 << 30]), "the inputs need"),
        (edit(call__arguments__self__shape=[3, 3]), "could not run there"),
        (edit(call__arguments__self__stride=[1]), "could not run there"),
        (edit(device="GPU-1234"), "--device cpu"),
    ],
)
def test_what_cannot_be_replayed_is_unknown_and_says_why(saved, change, cause, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["replay", str(change(saved)), "--seconds", "0.01"]) == 2
    assert cause in "".join(capsys.readouterr())


@pytest.mark.parametrize("flags", [["--device", "cuda:99"], ["--seconds", "0"], ["--seconds", str(math.nan)]])
def test_wrong_flags(saved, flags):
    assert main(["replay", str(saved), *flags]) == 2


def test_a_gpu_that_is_gone_is_not_replaced_by_its_neighbour(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("lightning_llmft.cli.replay.name_of", lambda _: "GPU-neighbour")
    case = product_case()[0].described(host=socket.gethostname(), device="GPU-lost")
    assert main(["replay", str(files.write(case, Path("found"), "lost"))]) == 2
    assert "does not see GPU-lost" in capsys.readouterr().err
