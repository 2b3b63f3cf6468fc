"""Running a case's operator again, on any device, to learn whether that one errs."""

import functools
import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.evidence.operands import bytes_of, operands_in, unpacked
from lightning_llmft.evidence.record import Call, Case
from lightning_llmft.measure.operator_checks import OperatorChecks
from lightning_llmft.measure.round_off import Spread, have_same_bits
from lightning_llmft.pytorch.operators import Operator, described
from lightning_llmft.pytorch.products import shortening_fp32
from lightning_llmft.text import byte_size, counted

# What registers the operators of a namespace. A file cannot make us import anything else.
_LIBRARIES = {"bitsandbytes": "bitsandbytes", "flash_attn": "flash_attn", "flash_attn_3": "flash_attn_interface"}
# Another kind of device may round its inputs to bfloat16. As a share of the result's scale, before the margin.
_OTHER_KERNEL = 0.01


class Finding(NamedTuple):
    """``limits`` say how this replay fell short of the original call."""

    verdict: Literal["good", "bad", "unknown"]
    reason: str
    limits: list[str]


def replay(case: Case, device: torch.device, seconds: float) -> Finding:
    if (call := case.record.call) is None:
        reason = "this fault was proved without catching an operator at it, so there is none to run again"
        return Finding("unknown", f"{reason}. `llmft screen` tests a device with work of its own", [])
    operator, limits = _operator_named(call.operator), _limits(case, call)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    try:
        if (needed := sum(map(bytes_of, operands_in(call.arguments)))) > free:
            return Finding("unknown", f"the inputs need {byte_size(needed)}, and {byte_size(free)} are free", limits)
        generator = torch.Generator().manual_seed(0)
        arguments = {name: unpacked(value, case.tensors, device, generator) for name, value in call.arguments.items()}
        run = functools.partial(_run_as_recorded, operator, arguments)
        if is_other := not _has_kernel(operator, device) and operator.name.startswith("_scaled_dot_product"):
            run = functools.partial(_run_own_attention, arguments)
            limits.append(f"{operator.name} is another kind of device's kernel, so this one ran its own attention")
        is_comparable = not (limits or is_other or _draws(operator, arguments))
        if operator.name == "_int_mm":
            right = case.tensors.get("result.right") if is_comparable and call.has_majority else None
            run_once = functools.partial(operator.overload, *arguments.values())
            finding = Finding(*_repeat_exactly(run_once, right, seconds), limits)
        else:
            with shortening_fp32(device, call.fp32_precision):
                finding = Finding(*_repeat(run, case, call, seconds, is_comparable), limits)
    except (RuntimeError, IndexError, KeyError, TypeError, ValueError) as error:
        cause = next(iter(str(error).splitlines()), repr(error)).rstrip(".")
        return Finding("unknown", f"{operator.name} could not run there: {cause}", limits)
    if finding.verdict == "good" and call.repeats_exactly and not is_comparable:
        reason = "it repeats itself, but so may this fault, which shows only beside the right answer"
        return Finding("unknown", f"{reason}. Replay the .safetensors file, or run `llmft screen`", limits)
    return finding


def _repeat(
    run: Callable[[], list[Tensor]], case: Case, call: Call, seconds: float, is_comparable: bool
) -> tuple[Literal["good", "bad", "unknown"], str]:
    checks, deadline, calls = OperatorChecks(nn.Identity()), time.monotonic() + seconds, 0
    checks.is_allowed = checks.is_on = True
    while not calls or time.monotonic() < deadline:
        with _checked(checks):
            results = run()
        calls += 1
        if checks.wrong:
            return "bad", f"in call {calls:,}, {str(checks.wrong[0]).replace(', forward pass)', ')')}"
        if checks.too_large or not checks.coarsest:
            return "unknown", "there was no memory for a second result" if checks.too_large else "nothing was compared"
        if calls == 1 and is_comparable and (unlike := _against_record(results[call.result].cpu(), case, call)):
            return unlike
    return "good", _agreement(2 * calls)


def _repeat_exactly(
    run: Callable[[], Tensor], right: Tensor | None, seconds: float
) -> tuple[Literal["good", "bad"], str]:
    """Integers have no round-off, and the checks of training leave them out."""
    deadline, first, executions = time.monotonic() + seconds, run(), 1
    if right is not None and not torch.equal(first.cpu(), right):
        return "bad", "a product of integers was not the one that the evidence holds as right"
    while executions == 1 or time.monotonic() < deadline:
        executions += 1
        if not torch.equal(run(), first):
            return "bad", f"in call {executions:,}, a product of integers gave two results on the same inputs"
    return "good", _agreement(executions)


def _agreement(executions: int) -> str:
    rate = f" A device that erred in 1 of {executions // 3:,} would have shown it (95% confidence)" * (executions > 5)
    return f"{counted(executions, 'execution')} agreed.{rate}".rstrip(".")


def _against_record(result: Tensor, case: Case, call: Call) -> tuple[Literal["bad", "unknown"], str] | None:
    """Repeats cannot show a fault that comes every time."""
    index, wrong, right = (case.tensors[f"differing.{name}"] for name in ("index", "wrong", "right"))
    here = torch.atleast_1d(result)[index.unbind(1)]
    # A healthy device may flush the smallest numbers to zero.
    is_telling = len(index) and not right.abs().max() < torch.finfo(right.dtype).tiny
    if call.has_majority and is_telling and have_same_bits(here, wrong):
        return "bad", f"it gave the very wrong values of the evidence, in {counted(len(index), 'element')}"
    whole = case.tensors.get("result.right")
    if call.has_majority and whole is not None and not have_same_bits(whole, result):
        # Where the record is not finite, the memory may have been left as it was.
        spread = Spread([whole, result], torch.atleast_1d(whole).isfinite())
        if spread.beyond_round_off(_OTHER_KERNEL).any():
            return "unknown", "it repeats itself, but its result is far from the one that the evidence holds as right"
    return None


@contextmanager
def _checked(checks: OperatorChecks) -> Iterator[None]:
    checks.attach()
    try:
        yield
    finally:
        checks.detach()


def _operator_named(name: str) -> Operator:
    space, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    if space in _LIBRARIES:
        with suppress(ImportError):
            importlib.import_module(_LIBRARIES[space])
    found = getattr(getattr(getattr(torch.ops, space, None), packet, None), variant or "default", None)
    if not isinstance(found, OpOverload):
        advice = f"Install {_LIBRARIES[space]}" if space in _LIBRARIES else "Use the version that the evidence names"
        raise ConfigurationError(f"PyTorch {torch.__version__} here has no operator {name!r}. {advice}.")
    if (operator := described(found)) is None:
        raise ConfigurationError(f"{name!r} is none of the operators that are checked, so it is not run.")
    return operator


def _limits(case: Case, call: Call) -> list[str]:
    operands = operands_in(call.arguments)
    if operands and not case.tensors:
        return ["the inputs are not at hand, so random ones of the same shapes, types and sizes stood in"]
    if lacking := [one.name.removeprefix("input.") for one in operands if one.stored != "whole"]:
        return [f"the file had no room for all of {', '.join(lacking)}, so random values filled the rest"]
    return []


def _has_kernel(operator: Operator, device: torch.device) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.overload.name(), device.type.upper())


def _draws(operator: Operator, arguments: dict[str, Any]) -> bool:
    return operator.is_random and (operator.family != "attention" or bool(arguments.get("dropout_p")))


def _run_as_recorded(operator: Operator, arguments: dict[str, Any]) -> list[Tensor]:
    written = {name for _, name in operator.written}
    given = {
        name: value.clone() if name in written and value is not None else value for name, value in arguments.items()
    }
    schema = operator.overload._schema.arguments
    args = [given.pop(one.name) for one in schema if one.name in given and not one.kwarg_only]
    return operator.results(operator.overload(*args, **given), args, given)


def _run_own_attention(arguments: dict[str, Any]) -> list[Tensor]:
    gradient = arguments.get("grad_out", arguments.get("grad_out_"))
    query, key, value = inputs = [
        arguments[name].detach().requires_grad_(gradient is not None) for name in ("query", "key", "value")
    ]
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    output = nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=mask is None and bool(arguments.get("is_causal")),
        scale=arguments.get("scale"),
        enable_gqa=query.shape[-3] != key.shape[-3],
    )
    return [output] if gradient is None else list(torch.autograd.grad(output, inputs, gradient))
