import functools
import gc
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

from benchmarks.accelerator import accelerator_path, counted
from lightning_llmft import LLMFTWarning
from lightning_llmft.measure import cpp, scan_native, scan_reference
from lightning_llmft.measure.scan import Scan, checksum, inner_tensors
from lightning_llmft.measure.scan_reference import Wanted
from lightning_llmft.pytorch.bits import words
from tests.measure.cases import DTYPES, EVERYTHING, assert_like_reference, assorted, drawn, extremes

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=["native", "reference", "accelerator"])
def back_end(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "reference":
        monkeypatch.setattr(scan_native, "library", lambda: None)
    if request.param == "accelerator":
        with accelerator_path():
            yield
    else:
        yield


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def row(tensor, partner=None):
    return tuple(column[0].item() for column in EVERYTHING([tensor], [partner]).result())


NOTHING = (0, 0.0, 0.0, 0.0, 0.0, False)


def test_the_numbers(back_end):
    tensor, partner = torch.tensor([[1.0, -4.0], [2.0, 0.5]]), torch.tensor([[3.0, 1.0], [0.0, 8.0]]).bfloat16()
    assert row(tensor, partner)[1:] == (-0.5, 21.25, 4.0, 3.0, True)
    assert row(tensor.T, partner)[4] == 9.0
    assert row(tensor.long(), partner)[1:] == NOTHING[1:]
    assert row(torch.ones(0, 3)) == (*NOTHING[:-1], True)
    assert [len(column) for column in EVERYTHING([], []).result()] == [0] * 6


def test_the_checksum_is_what_its_definition_says(back_end):
    data, key = drawn(4096 * 2 + 7, torch.uint8), scan_reference.key
    padded = np.frombuffer(bytes(data.tolist()) + b"\0", "<u4").tolist()
    expected = len(data) * (key(0) | 1)
    for at, word in enumerate(padded):
        expected += word * (key(at % 1024) % 2**64 >> 32 | 1) * (key(1024 + at // 1024) | 1)
    assert checksum(data) % 2**64 == expected % 2**64


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_stride_and_offset(dtype):
    tensors, partners = assorted(dtype)
    rows = EVERYTHING(tensors, partners).result()
    assert_like_reference(rows, tensors, partners)
    for column in rows[:4]:
        assert column[0:-1:4].tolist() == column[1:-1:4].tolist()  # the same values, laid out in two ways


@pytest.mark.parametrize("wanted", range(8))
def test_only_what_is_asked_for(wanted):
    scan = Scan(**{flag.name.lower(): bool(wanted & flag) for flag in Wanted})
    for dtype in FLOATS:
        tensors, partners = assorted(dtype, shapes=[(33, 65)])
        assert_like_reference(scan(tensors, partners).result(), tensors, partners, Wanted(wanted))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extreme_values(dtype):
    tensors = extremes(dtype)
    rows = EVERYTHING(tensors, tensors).result()
    assert_like_reference(rows, tensors, tensors)
    assert np.isnan(rows.peaks[:6]).all() and np.isinf(rows.peaks[6:12]).all()
    if dtype != torch.float64:
        assert np.isfinite(rows.squares[12:]).all() and (rows.squares[12:-1] > 0).all()


def test_a_dot_product_that_only_its_partner_makes_large():
    assert row(torch.full((64,), 2.0**40), torch.full((64,), 2.0**100))[4] == 2.0**146


@pytest.mark.parametrize("shape", [(700_001,), (3, 300_001), (901, 601)])
def test_tensors_of_many_chunks_on_any_threads(shape, threads):
    tensors, partners = assorted(torch.bfloat16, shapes=[shape])
    found = set()
    for count in (1, 2, 3):
        threads(count)
        rows = EVERYTHING(tensors, partners).result()
        reference = scan_reference.scan(tensors[1], partners[1], ~Wanted(0))
        found.add((*(column.tobytes() for column in rows), tuple(reference.tolist())))
    assert len(found) == 1
    assert_like_reference(rows, tensors, partners)


def test_elements_at_an_odd_address():
    tensor = torch.randn(3000)
    odd = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=torch.float32, offset=1)
    odd.view(torch.uint8).copy_(tensor.view(torch.uint8))
    assert row(odd, odd) == row(tensor, tensor)


@pytest.mark.parametrize("flags", [(), ("-mavx2", "-mf16c")], ids=["portable", "avx2"])
def test_builds_for_other_processors(flags, monkeypatch):
    if flags and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the usual build is this one, or this processor cannot run it")
    monkeypatch.setattr(cpp, "_TUNINGS", (flags,))
    monkeypatch.setattr(scan_native, "library", functools.cache(scan_native.library.__wrapped__))
    for dtype in FLOATS:
        tensors, partners = assorted(dtype, shapes=[(33, 65)])
        assert_like_reference(EVERYTHING(tensors, partners).result(), tensors, partners)
        assert_like_reference(EVERYTHING(tensors := extremes(dtype)).result(), tensors)


def test_it_follows_every_change_to_a_tensor(back_end):
    tensor = torch.randn(6, 6)
    for change in (
        lambda: setattr(tensor, "data", torch.randn(6, 6)),
        tensor.t_,
        lambda: setattr(tensor, "data", tensor.view(torch.int32)),
        lambda: tensor.as_strided_((5, 6), (1, 6)),
    ):
        before = row(tensor)
        change()
        assert before != row(tensor) == row(tensor.clone(memory_format=torch.contiguous_format))


@pytest.mark.parametrize("bytes_left", [0, 399])
def test_memory_that_is_not_there_is_not_read(back_end, bytes_left):
    whole, healthy = torch.randn(100), torch.randn(50)
    view = whole[50:]
    whole.untyped_storage().resize_(bytes_left)
    for tensor in (whole, view, torch.ones(50, device="meta"), torch._efficientzerotensor(50)):
        assert row(tensor, healthy) == NOTHING
        assert row(healthy, tensor) == row(healthy)


def test_partners_that_do_not_fit(back_end):
    tensor = torch.randn(4, 6)
    for partner in (torch.ones(6, 4), torch.ones(24), torch.ones(4, 6).long(), torch.ones(4, 6).to_sparse()):
        assert row(tensor, partner) == row(tensor)
    with pytest.raises(ValueError, match="1 partners for 2 tensors"):
        EVERYTHING([tensor, tensor], [None])


def test_a_home_moves_no_ordinary_tensor(back_end):
    tensor = torch.randn(5)
    assert EVERYTHING([tensor], homes=[torch.device("cuda", 0)]).result().checksums[0] == checksum(tensor)


@pytest.mark.filterwarnings("ignore::UserWarning:tests")
def test_tensors_that_are_not_real_arrays(back_end):
    dense, number = torch.tensor([[0.0, -3.0], [2.0, 0.0]]), torch.tensor([3 - 4j])
    for sparse in (dense.to_sparse(), dense.to_sparse_csr()):
        assert row(sparse, dense)[1:] == (-1.0, 13.0, 3.0, 0.0, True)
    assert checksum(dense.to_sparse()) != checksum(torch.tensor([[-3.0, 0.0], [2.0, 0.0]]).to_sparse())
    assert row(number, number)[1:] == (-1.0, 25.0, 4.0, 25.0, True)
    assert row(number.conj()) == row(number.conj().resolve_conj())
    assert checksum(number.conj().imag) == checksum(number.imag)
    quantized = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
    assert row(quantized) == row(quantized.int_repr())
    if hasattr(torch, "float4_e2m1fn_x2"):
        assert row(dense.view(torch.float4_e2m1fn_x2)) == (checksum(dense), *NOTHING[1:])


@pytest.mark.parametrize("chosen", [slice(1), slice(1, 2), slice(2)], ids=["sparse", "wrapper", "both"])
def test_odd_tensors_change_no_other_row(back_end, chosen):
    odd = [torch.eye(2).to_sparse(), TwoTensor(torch.ones(2), torch.zeros(2))][chosen]
    tensors, partners = assorted(torch.float32, shapes=[(33, 65)])
    tensors, partners = [*odd, *tensors, torch.ones(2)], [*odd, *partners, odd[0]]
    rows = zip(*(column.tolist() for column in EVERYTHING(tensors, partners).result()), strict=True)
    assert list(rows) == list(map(row, tensors, partners))


def test_subclasses(back_end):
    class Marked(nn.Parameter):
        pass

    one, other = torch.randn(9), torch.randn(9)
    assert row(Marked(one), Marked(other)) == row(one, other)
    assert [(type(part), part.data_ptr()) for part in inner_tensors(Marked(one))] == [(torch.Tensor, one.data_ptr())]
    nested = TwoTensor(TwoTensor(one, other), TwoTensor(other, other))
    assert [part.data_ptr() for part in inner_tensors(nested)] == [one.data_ptr(), *[other.data_ptr()] * 3]
    assert checksum(TwoTensor(one, other)) != checksum(TwoTensor(other, one))
    assert row(nested)[1:] == NOTHING[1:]


def test_a_subclass_that_hides_its_bytes_is_named():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    with pytest.warns(LLMFTWarning, match="Opaque.*not checked"):
        assert row(torch.Tensor._make_wrapper_subclass(Opaque, (5,))) == NOTHING


def test_torchao(back_end):
    quantization = pytest.importorskip("torchao.quantization")
    from torchao.optim import AdamW8bit

    frozen, trained = nn.Linear(64, 64), nn.Linear(64, 64)
    quantization.quantize_(frozen, quantization.Int8WeightOnlyConfig())
    moment = AdamW8bit(trained.parameters())._new_buffer(trained.weight, True)
    for tensor in (frozen.weight, moment):
        parts = inner_tensors(tensor)
        assert len(parts) > 1
        for part in parts:
            before = checksum(tensor)
            words(part).view(-1)[-1] ^= 1
            assert checksum(tensor) != before
            words(part).view(-1)[-1] ^= 1
            assert checksum(tensor) == before


def test_a_shard(back_end, tmp_path, request):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    tensor = torch.randn(8, 3)
    shard = nn.Parameter(distribute_tensor(tensor, init_device_mesh("cpu", (1,)), [Shard(0)]))
    assert row(shard, shard) == row(tensor, tensor)


def test_it_leaves_no_trace(back_end):
    weight = nn.Parameter(torch.randn(50))
    activation = weight * 2
    pending, reference = EVERYTHING([weight, activation], [activation, weight]), weakref.ref(activation)
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        EVERYTHING([weight, activation], [activation, weight]).result()
    del activation
    gc.collect()
    assert reference() is None and pending.result().measurable.all()
    assert weight._version == 0 and weight.untyped_storage().resizable()


def test_an_accelerator_gets_the_same_few_operators_for_any_number_of_tensors():
    operators = []
    with accelerator_path():
        EVERYTHING([torch.ones(1)]).result()
        for count in (2, 500):
            tensors = [drawn(32, (torch.float32, torch.bfloat16)[at % 2]) for at in range(count)]
            with counted() as counts:
                EVERYTHING(tensors, tensors)
            assert (counts.launches, counts.waits) == (3, 0)
            operators.append(counts.operators)
    assert operators[0] == operators[1] < 10


def python_calls(tensors):
    events = []
    EVERYTHING(tensors, tensors).result()
    sys.setprofile(lambda _, event, __: events.append(event))
    EVERYTHING(tensors, tensors).result()
    sys.setprofile(None)
    return events.count("call")


def test_python_calls_do_not_grow_with_the_tensors():
    assert python_calls([torch.ones(4)]) == python_calls([torch.ones(4) for _ in range(300)])


def test_quantised_parameters_are_as_cheap_as_plain_ones(back_end):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    packed = bitsandbytes.nn.Params4bit(torch.randn(64, 64), requires_grad=False).to("cpu")
    assert packed.bnb_quantized and row(packed) == row(packed.data)
    if scan_native.library():
        assert python_calls([packed] * 50) == python_calls([packed.data] * 50)


def test_one_wrapper_does_not_have_the_others_taken_apart():
    wrapper, plain = TwoTensor(torch.ones(4), torch.ones(4)), [torch.ones(4) for _ in range(300)]
    assert python_calls([wrapper, *plain]) - python_calls([wrapper]) <= 2 * len(plain)


def test_without_a_compiler_it_warns_once(monkeypatch):
    tensor = torch.randn(50)
    expected = checksum(tensor)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(scan_native, "library", functools.cache(scan_native.library.__wrapped__))
    with pytest.warns(LLMFTWarning, match="native scan could not be built") as caught:
        assert [checksum(tensor), checksum(tensor)] == [expected] * 2
    assert len(caught) == 1


def test_builds_at_the_same_time_leave_one_library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (source := tmp_path / "small.cpp").write_text('extern "C" int answer() { return 42; }')
    with ThreadPoolExecutor(3) as pool:
        assert [loaded.answer() for loaded in pool.map(cpp.load, [source] * 3)] == [42] * 3
    assert [path.suffix for path in (tmp_path / "lightning_llmft").iterdir()] == [".so"]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_of_a_process_with_threads():
    code = """if True:
        import os, signal, torch
        from lightning_llmft.measure.scan import checksum
        torch.set_num_threads(2)
        tensor = torch.randn(1_000_000)
        before = checksum(tensor)
        if not os.fork():
            signal.alarm(60)
            os._exit(checksum(tensor) != before)
        print(os.wait()[1])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=200) == "0\n"


def test_handles_are_read_from_the_objects_as_python_gives_them(monkeypatch):
    tensors, partners = assorted(torch.float32, shapes=[(33, 65), (0, 3)])
    partners = [None, *partners[1:]]
    assert scan_native._handle_offset() is not None
    direct = EVERYTHING(tensors, partners).result()
    monkeypatch.setattr(scan_native, "_handle_offset", lambda: None)
    assert all(map(np.array_equal, direct, EVERYTHING(tensors, partners).result()))


def test_what_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match="got float"):
        EVERYTHING([torch.ones(2), 1.0])
