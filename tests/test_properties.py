"""What must hold for any tensor and any schedule of faults. The examples are the same on every run."""

import math
import tempfile
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lightning_llmft import DualRecovery, Fault, FaultInjector
from lightning_llmft.measure.scan import Scan, checksum
from lightning_llmft.pytorch.bits import bit_field, bit_mask, raw_bytes, words
from tests.support import assert_same, fit

pytestmark = pytest.mark.slow

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.complex64]
SITES = ["activation", "activation_grad", "weight_grad", "matmul", "loss", "weight", "optimizer_state"]
STEPS = 9


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


@st.composite
def matrices(draw, dtypes=tuple(FLOATS + OTHERS)):
    """Any bits at all. Some rows line up with the scan's blocks, and the largest matrices span several chunks."""
    dtype, rows = draw(st.sampled_from(dtypes)), draw(st.sampled_from([2, 17, 300]))
    columns = draw(st.sampled_from([2, 33, 256, 1021, 2042]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    return torch.randint(256, (rows, columns * dtype.itemsize), generator=generator, dtype=torch.uint8).view(dtype)


@seeded(150)
@given(matrices(FLOATS), st.data())
def test_a_flip_changes_one_bit_of_its_field(tensor, data):
    field = data.draw(st.sampled_from(["sign", "exponent", "mantissa"]))
    bit, struck = data.draw(st.sampled_from(bit_field(field, tensor.dtype))), tensor.clone()
    words(struck)[1, 1] ^= bit_mask(bit, tensor.dtype)
    changed = (raw_bytes(struck) ^ raw_bytes(tensor)).numpy().tobytes()
    assert int.from_bytes(changed, "little") == 1 << 8 * tensor.itemsize * (tensor.shape[1] + 1) + bit
    old, new = float(tensor[1, 1]), float(struck[1, 1])
    assume(all(torch.finfo(tensor.dtype).tiny <= abs(value) < math.inf for value in (old, new)))
    (old_fraction, old_power), (new_fraction, new_power) = math.frexp(abs(old)), math.frexp(abs(new))
    differences = {
        "sign": (old < 0) != (new < 0),
        "exponent": old_power != new_power,
        "mantissa": old_fraction != new_fraction,
    }
    assert [name for name, differs in differences.items() if differs] == [field]


@seeded(400)
@given(matrices(), st.sampled_from(["flip", "pair", "row", "tile", "swap", "swap rows"]), st.data())
def test_the_checksum_catches(tensor, damage, data):
    struck = tensor.clone()
    grid = words(struck).view(len(struck), -1)
    places = st.tuples(*(st.integers(0, size - 1) for size in grid.shape))
    (row, column), other = data.draw(st.lists(places, min_size=2, max_size=2, unique=True))
    mask = bit_mask(data.draw(st.integers(0, 8 * grid.itemsize - 1)), grid.dtype)
    if damage == "swap":
        grid[row, column], grid[other] = grid[other].clone(), grid[row, column].clone()
    elif damage == "swap rows":
        grid[[row, row - 1]] = grid[[row - 1, row]]
    else:
        regions = {"row": [row], "tile": [(slice(row, row + 16), slice(column, column + 16))], "flip": [(row, column)]}
        for region in regions.get(damage, [(row, column), other]):
            grid[region] ^= mask
    assume(not torch.equal(words(struck), words(tensor)))
    assert checksum(struck) != checksum(tensor) == checksum(tensor.clone())


@seeded(60)
@given(st.sampled_from(FLOATS[:4]), st.sampled_from([-1, 0, 1]), st.floats(width=16), st.integers(0, 599_999))
def test_the_magnitude_that_comes_with_a_checksum(dtype, sign, planted, place):
    tensor = torch.randn(600_000, generator=torch.Generator().manual_seed(place)).to(dtype)
    tensor = tensor.abs() * sign if sign else tensor
    tensor[place] = planted
    rows = Scan(checksums=True, peaks=True)([tensor]).result()
    torch.testing.assert_close(rows.peaks.item(), tensor.abs().max().item(), rtol=0, atol=0, equal_nan=True)
    assert rows.checksums[0] == checksum(tensor)


def test_a_checksum_does_not_depend_on_the_threads(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    tensor, sums = torch.randn(5_000_000), set()
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        sums.add(checksum(tensor))
    assert len(sums) == 1


@st.composite
def schedules(draw):
    """At most two faults in a step, and none in the next: more in a row are rightly called persistent."""
    accumulation, faults = draw(st.sampled_from([1, 2, 5])), []
    for step in draw(st.lists(st.sampled_from([2, 4, 6, 8]), min_size=1, unique=True)):
        # The second strikes during the recovery from the first.
        for attempt in range(draw(st.integers(1, 2))):
            site, micro_batch = draw(st.sampled_from(SITES)), draw(st.integers(0, accumulation - 1))
            where = {"step": step, "micro_batch": micro_batch, "attempt": attempt, "site": site}
            faults.append(Fault(**where, bits=draw(st.integers(0, 31)), count=1 if site == "loss" else 3))
    return accumulation, faults


@seeded(40)
@given(schedules(), st.integers(1, 6), st.integers(0, 1000))
def test_any_schedule_of_faults_is_recovered_exactly(schedule, snapshot_every, seed):
    accumulation, faults = schedule
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*never struck")
        options = {"steps": STEPS, "accumulate_grad_batches": accumulation, "default_root_dir": folder}
        recovery = DualRecovery(audit_every=1, snapshot_every=snapshot_every)
        run = fit([FaultInjector(faults, seed=seed), recovery], **options)
        assert_same(run, fit(**options))
    assert run.flips
