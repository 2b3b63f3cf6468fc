"""What damage a checksum shows."""

import subprocess
import sys

import pytest
import torch

from lightning_llmft.measure import scan_reference
from lightning_llmft.measure.scan import checksum, checksums
from lightning_llmft.pytorch.bits import bit_mask, words

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def by_reference(tensor):
    return scan_reference.scan(tensor, None, scan_reference.Wanted.CHECKSUMS)[0].item()


@pytest.fixture(params=[checksum, by_reference])
def summed(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [1, 2, 4, 100])
@pytest.mark.parametrize("shape", [(11, 13), (256, 256)])
def test_the_same_bit_in_many_words(summed, dtype, count, shape):
    tensor = torch.randn(shape).to(dtype)
    before = summed(tensor)
    assert summed(tensor.clone()) == before
    for bit in range(8 * dtype.itemsize):
        for elements in (torch.randperm(tensor.numel())[:count], torch.arange(count)):
            struck = tensor.clone()
            words(struck).view(-1)[elements] ^= bit_mask(bit, dtype)
            assert summed(struck) != before


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_zeroed_row(summed, dtype):
    tensor = torch.randn(256, 256).to(dtype)
    struck = tensor.clone()
    struck[17] = 0
    assert summed(struck) != summed(tensor)


# 1,024 words of 32 bits are one block, and 65,536 one chunk.
@pytest.mark.parametrize("distance", [1, 2, 256, 1024, 2042, 2044, 60_000, 65_536])
def test_two_words_swap(summed, distance):
    tensor = torch.randn(300 * 256)
    struck = tensor.clone()
    struck[[5, 5 + distance]] = tensor[[5 + distance, 5]]
    assert summed(struck) != summed(tensor)


def test_bits_count_and_not_values(summed):
    assert summed(torch.tensor([0.0])) != summed(torch.tensor([-0.0]))
    assert summed(torch.tensor([torch.nan])) == summed(torch.tensor([torch.nan]))


def test_strides_do_not_count(summed):
    tensor = torch.randn(40, 30)
    assert summed(tensor.T) == summed(tensor.T.contiguous())
    assert summed(tensor.view(-1)[1:]) == summed(tensor.view(-1)[1:].clone())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.complex64, torch.float8_e4m3fn])
def test_any_dtype(summed, dtype):
    assert summed(torch.tensor([1, 0, 1]).to(dtype)) != summed(torch.tensor([1, 1, 0]).to(dtype))


def test_sparse_empty_and_scalar_tensors():
    tensors = {"a": torch.eye(3).to_sparse(), "b": torch.eye(3).flip(0).to_sparse(), "c": torch.ones(0)}
    assert len(set(checksums(tensors | {"d": torch.tensor(1.0)}).result().values())) == 4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_every_single_bit(dtype):
    data = torch.randint(256, (4096 + 24,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sums = {checksum(data.view(dtype))}
    for bit in range(8):
        struck = data ^ (torch.eye(len(data), dtype=torch.uint8) << bit)
        found = checksums(dict(enumerate(struck.view(dtype)))).result().values()
        assert sums.isdisjoint(found)


def test_no_two_words_of_a_block_share_a_key():
    """So any swap within a block shows, and here every swap across three blocks."""
    ones = torch.eye(3 * 1024, dtype=torch.int32)
    keys = {(value - checksum(ones[0] * 0)) % 2**64 for value in checksums(dict(enumerate(ones))).result().values()}
    assert len({key % 2**33 for key in keys}) == len(ones) and all(key % 2 for key in keys)


def test_zeros_of_different_lengths(summed):
    assert len({summed(torch.zeros(count)) for count in (0, 1, 2, 1024)}) == 4


def test_a_thread_that_outlives_the_main_one_can_take_checksums():
    code = """if True:
        import threading, torch
        from lightning_llmft.measure.scan import checksums
        torch.set_num_threads(2)
        state = {"w": torch.randn(5_000_000)}
        before = checksums(state).result()
        def later():
            threading.main_thread().join()
            print(checksums(state).result() == before)
        threading.Thread(target=later).start()
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "True\n"
