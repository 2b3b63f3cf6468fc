"""The screen's work, sizes and allowances on real kernels."""

import json

import pytest
import torch

from lightning_llmft.cli.main import main
from lightning_llmft.faults.erring import erring
from lightning_llmft.screen.formats import FORMATS, formats_of
from lightning_llmft.screen.rounds import rounds

GPU = torch.device("cuda:0")
# Enough for each piece of work to have its turn.
ONE_TURN = 1400


@pytest.fixture(params=FORMATS, ids=lambda one: one.name)
def format(request):
    if request.param not in formats_of(GPU):
        pytest.skip("this GPU lacks the format")
    return request.param


def screened(capsys, *options):
    status = main(["screen", "--json", f"--expect={torch.cuda.device_count()}", *options])
    return status, json.loads(capsys.readouterr().out)


def test_a_recent_gpu_has_every_format():
    if torch.version.hip or torch.cuda.get_device_capability(GPU) < (8, 9):
        pytest.skip("needs fp8")
    assert formats_of(GPU) == list(FORMATS)


def test_healthy_kernels_give_no_finding_and_the_same_digests(format):
    first, second = (list(rounds(GPU, [format], 0, ONE_TURN, takes_digests=True)) for _ in range(2))
    assert [found.text for one in first if (found := one.proof or one.doubt)] == []
    assert [one.digest for one in first] == [one.digest for one in second]
    assert format.is_for_products or any(one.executions.get("attention") for one in first)


@pytest.mark.parametrize(("repeats_exactly", "check"), [(False, "repeat"), (True, "identity")])
def test_a_wrong_product_is_proof(format, repeats_exactly, check):
    with erring(1.0, family="product", shape="zeros", device=GPU, repeats_exactly=repeats_exactly):
        *_, last = rounds(GPU, [format], 0, ONE_TURN)
    assert last.proof.check == check


def test_the_command_passes_every_gpu(capsys):
    torch.cuda.empty_cache()
    status, record = screened(capsys)
    assert status == 0, record["summary"]
    assert len({one["uuid"] for one in record["devices"]}) == torch.cuda.device_count()


def test_a_gpu_in_use_is_unknown(capsys):
    held = torch.empty(4 * 2**30, dtype=torch.uint8, device=GPU)
    status, record = screened(capsys, "--device=cuda:0")
    del held
    torch.cuda.empty_cache()
    assert status == 2
    assert "busy" in record["summary"]
