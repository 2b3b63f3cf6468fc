import sys
from collections import OrderedDict, defaultdict

import pytest
import torch

from lightning_llmft.measure.stamps import DictVersions, tensor_versions
from lightning_llmft.pytorch.writes import versions_of


def test_versions_are_pytorchs_own():
    with torch.inference_mode():
        without = torch.ones(2)
    base = torch.ones(4).add_(1).add_(1)
    tensors = [base, without, base[:2], torch.nn.Parameter(torch.ones(1)), torch.eye(2).to_sparse().mul_(2)] * 9
    assert tensor_versions(tensors).tolist() == versions_of(tensors)
    assert tensor_versions(tensors)[:3].tolist() == [2, 0, 2]


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="dicts have no versions")
@pytest.mark.parametrize("kind", [dict, OrderedDict, lambda **items: defaultdict(dict, items)])
@pytest.mark.parametrize(
    "change",
    [
        lambda one: one.update(old=[]),
        lambda one: one.setdefault("new"),
        lambda one: one.pop("old"),
        lambda one: one.clear(),
    ],
    ids=["replaced", "added", "removed", "cleared"],
)
def test_any_change_to_a_dict_shows(kind, change):
    versions = DictVersions([{}, table := kind(old=[])])
    before = versions.read()
    assert (table["old"], versions.read()) == ([], before)
    change(table)
    assert versions.read() != before
