"""The scan's kernels on a real device, against the reference on the CPU."""

import numpy as np
import pytest
import torch

from lightning_llmft.measure import scan_triton
from lightning_llmft.measure.scan import checksum
from tests.measure.cases import COMMON, EVERYTHING, assert_like_reference, assorted, extremes


@pytest.mark.parametrize("dtype", COMMON, ids=str)
def test_any_dtype_stride_and_offset(dtype):
    tensors, partners = assorted(dtype, "cuda")
    assert_like_reference(EVERYTHING(tensors, partners).result(), tensors, partners)
    assert not scan_triton._failures


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_extreme_values(dtype):
    tensors = extremes(dtype, "cuda")
    assert_like_reference(EVERYTHING(tensors, tensors).result(), tensors, tensors)


def test_large_tensors_give_the_same_bits_every_time():
    tensors, partners = assorted(torch.bfloat16, "cuda", [(2304, 2048)])
    runs = [EVERYTHING(tensors, partners).result() for _ in range(5)]
    assert len({tuple(column.tobytes() for column in rows) for rows in runs}) == 1
    assert_like_reference(runs[0], tensors, partners)


def test_more_elements_than_32_bits_can_count():
    tensor = torch.arange(4096, device="cuda").to(torch.uint8).expand(2**20 + 1, 4096)
    assert checksum(tensor) == checksum(tensor[0].cpu().expand(tensor.shape))


def test_several_devices_in_one_call():
    devices = ["cpu", *range(torch.cuda.device_count())]
    tensors = [torch.randn(5000).to(device) for device in devices * 2]
    assert_like_reference(EVERYTHING(tensors, tensors).result(), tensors, tensors)


def test_it_keeps_to_the_current_stream_and_does_not_wait():
    tensor, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    EVERYTHING([tensor.add_(1)]).result()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        pending = EVERYTHING([tensor.add_(1)])
        assert not stream.query()
    assert pending.result().sums[0] == 2 * len(tensor)


def test_freed_storage():
    view = torch.randn(1000, device="cuda")[500:]
    view.untyped_storage().resize_(0)
    assert not np.any(EVERYTHING([view]).result())


def test_the_fallback(monkeypatch):
    monkeypatch.setattr(scan_triton, "_failures", ["no launcher"])
    tensors, partners = assorted(torch.bfloat16, "cuda")
    assert_like_reference(EVERYTHING(tensors, partners).result(), tensors, partners)


def test_paged_optimizer_state_is_read_behind_the_update():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    weight = torch.nn.Parameter(torch.randn(512, 512, device="cuda"))
    weight.grad = torch.randn_like(weight)
    optimizer = bitsandbytes.optim.PagedAdamW32bit([weight])
    optimizer.step()
    state = optimizer.state[weight]["state1"]
    assert state.is_paged
    for homes in ([weight.device], None):
        bitsandbytes.functional.fill(state, 1.0)
        pending = EVERYTHING([state], homes=homes)
        assert pending._events  # queued on the device
        assert pending.result().sums[0] == state.numel()
