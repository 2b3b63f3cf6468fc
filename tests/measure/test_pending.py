import itertools

import pytest
import torch

from benchmarks.accelerator import accelerator_path, counted
from lightning_llmft.measure.pending import Pending
from lightning_llmft.measure.scan import checksum, checksums


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_results_that_were_queued_together_cost_one_wait(order):
    tensor = torch.tensor([1.0, 2.0])
    expected = [[1.0, 2.0], {"a": checksum(tensor)}, 2.0]
    with accelerator_path(), counted() as counts:
        queued = [
            Pending([tensor], lambda got: got[0].tolist()),
            checksums({"a": tensor}),
            Pending([tensor], lambda got: got[0][1].item()),
        ]
        assert counts.waits == 0
        assert [queued[at].result() for at in order] == [expected[at] for at in order]
        assert counts.waits == 1
        later = Pending([tensor[:1]], lambda got: got[0].tolist())
        assert queued[0].result() == expected[0] and counts.waits == 1
        assert later.result() == [1.0] and counts.waits == 2


def test_a_result_is_converted_once_and_only_when_it_is_read():
    seen = []
    pending = Pending([], seen.append).then(seen.append)
    assert seen == []
    pending.result(), pending.result()
    assert seen == [[], None]


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, bool, float, lambda x: x.tolist(), lambda x: x.cpu().item(), lambda x: x.equal(x)]
)
def test_the_count_sees_each_way_to_wait(read):
    tensor = torch.ones(1)
    with counted() as counts:
        read(tensor)
        read(tensor)
    assert counts.waits == 2
