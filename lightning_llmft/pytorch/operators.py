"""Getting between autograd and the kernels, for the operators that may safely run twice."""

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

Family = Literal["product", "attention", "other"]

# Only what is listed, since a schema does not tell all: batch norm and cuDNN's RNNs write to their inputs unannounced,
# `empty` returns garbage, and a plain `scatter` may let any of two writers win.
_FAMILIES: dict[Family, str] = {
    "product": r"(add|badd|addb)?(mm|bmm|mv)|dot|_(addmm_activation|int_mm|(scaled_)?grouped_mm|scaled_mm(_v2)?)"
    r"|convolution(_backward)?",
    "attention": r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?"
    r"|_flash_attention_(forward|backward)",
    "other": r"(native_layer_norm|native_group_norm|_fused_rms_norm|native_dropout|glu)(_backward)?"
    r"|_(safe_|log_)?softmax(_backward_data)?|nll_loss(2d)?_(forward|backward)|(mse|smooth_l1)_loss(_backward)?"
    r"|embedding(_dense_backward)?|index(_select|_add)?|index_put|_index_put_impl|gather|scatter_add"
    r"|sum|mean|prod|var|std|var_mean|amax|amin|max|min|linalg_vector_norm|logsumexp|cumsum|topk|sort"
    r"|cat|stack|constant_pad_nd|(slice|select)_backward|tril|triu|masked_fill|_to_copy"
    r"|(gelu|silu|softplus|threshold)(_backward)?",
}
# Sums in whatever order the threads arrive, so a round-off may be large beside an element whose terms cancel.
_ACCUMULATES = r"index_add|.*index_put.*|scatter_add|cumsum|(embedding_dense|convolution|.*attention.*)_backward"
# Operators of kernel libraries, which are registered when those are imported.
_LIBRARIES: dict[Family, str] = {
    "product": r"bitsandbytes::(gemv_4bit|int8_linear_matmul|int8_scaled_mm)",
    "attention": r"flash_attn(_3)?::_flash_attn(_varlen)?_(forward|backward)",
    "other": r"bitsandbytes::dequantize_(4bit|blockwise)",
}
# PyTorch keeps this key for a use of its own that has not come yet.
_KEY_NAME = "Fake"


class Operator(NamedTuple):
    """``written`` are the positions and names of the arguments that it changes."""

    overload: OpOverload
    name: str
    family: Family
    written: tuple[tuple[int, str], ...]
    accumulates: bool
    is_random: bool

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        names = (one.name for one in self.overload._schema.arguments)
        return (dict(zip(names, args, strict=False)) | dict(kwargs)).get(name)

    def targets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        given = (args[place] if place < len(args) else kwargs.get(name) for place, name in self.written)
        return [one for one in given if one is not None]

    def results(self, output: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The floats that one execution computed."""
        found = self.targets(args, kwargs) or (output if isinstance(output, tuple | list) else [output])
        if self.family == "attention" and not self.name.endswith(("backward", "_for_cpu")):
            found = found[:1]  # the others are padded, or serve debugging
        return [one for one in found if _holds_floats(one)]


# Gets an operator, its arguments and a function that executes it once: on those, or on others if it is given any.
# Returns the operator's output.
Layer = Callable[[Operator, Sequence[Any], Mapping[str, Any], Callable[..., Any]], Any]


def _holds_floats(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.element_size() > 1
        and value.numel() > 0
        and _is_plain(value)
    )


def _is_plain(tensor: Tensor) -> bool:
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (has_own_dispatch or tensor.is_meta or tensor.is_nested)


@functools.cache
def described(overload: OpOverload) -> Operator | None:
    """``None`` unless it is known that running it again does no harm."""
    schema, is_own = overload._schema, overload.namespace == "aten"
    name = schema.name.removeprefix("aten::").removesuffix("_")
    patterns = _FAMILIES if is_own else _LIBRARIES
    family = next((family for family, pattern in patterns.items() if re.fullmatch(pattern, name)), None)
    is_random = torch.Tag.nondeterministic_seeded in overload.tags or (family == "attention" and not is_own)
    if family is None and is_own and torch.Tag.pointwise in overload.tags and not is_random:
        family = "other"
    arguments = list(enumerate(schema.arguments))
    # An `out` may be resized, and a composite operator comes by again as its parts.
    if family is None or any(one.is_out for _, one in arguments) or _is_composite(overload):
        return None
    written = tuple((place, one.name) for place, one in arguments if one.alias_info and one.alias_info.is_write)
    if not written and any(one.alias_info for one in schema.returns):
        return None
    accumulates = bool(re.fullmatch(_ACCUMULATES, name)) or not is_own
    return Operator(overload, name, family, written, accumulates, is_random)


def _is_composite(overload: OpOverload) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    return not torch._C._dispatch_has_kernel(overload.name()) or (
        has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA"))
    )


def is_passed_by(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of it meets no layer."""
    return (
        not all(_is_plain(one) for one in args if isinstance(one, Tensor))
        or ("index_put" in operator.name and not operator.argument("accumulate", args, kwargs))
        # A transfer may still be under way when it returns.
        or (operator.name == "_to_copy" and kwargs.get("device") not in (None, getattr(args[0], "device", None)))
    )


def _through_layers(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    global _calls
    _calls += 1
    return _beneath(0 if is_passed_by(operator, args, kwargs) else len(_layers), operator, args, kwargs)


def _beneath(height: int, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not height:
        return operator.overload(*args, **kwargs)

    def execute(*other_args: Any, **other_kwargs: Any) -> Any:
        return _beneath(height - 1, operator, other_args or args, other_kwargs or kwargs)

    return _layers[height - 1](operator, args, kwargs, execute)


class _Key:
    """Intercepts at a dispatch key. A ``TorchDispatchMode`` makes autograd choose other formulas, as for ``cumprod``,
    and so changes bits. A key does not, and views never reach Python."""

    def __init__(self, key: torch._C.DispatchKey) -> None:
        self._key, self._keys = key, torch._C.DispatchKeySet(key)
        self._library = torch.library.Library("_", "IMPL")
        self._library.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        # Such as `cond` and `flex_attention`, which dispatch in Python and do not see that fallback.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for higher_order in torch._ops._higher_order_ops.values():
            higher_order.fallthrough(key)
        self._libraries: dict[str, torch.library.Library] = {}
        self._known: set[str] = set()
        self._modules = 0

    def _register_new_operators(self) -> None:
        names = set(torch._C._dispatch_get_all_op_names()) - self._known
        self._known |= names
        for name in names:
            space, _, rest = name.partition("::")
            if space == "aten" or any(re.match(pattern, name) for pattern in _LIBRARIES.values()):
                packet, _, variant = rest.partition(".")
                overload = getattr(getattr(getattr(torch.ops, space), packet, None), variant or "default", None)
                if isinstance(overload, OpOverload) and (operator := described(overload)):
                    if space not in self._libraries:
                        self._libraries[space] = torch.library.Library(space, "IMPL")
                    self._libraries[space].impl(overload, functools.partial(self._kernel, operator), _KEY_NAME)

    @torch.compiler.disable
    def _kernel(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(self._keys):
            if torch._C._len_torch_dispatch_stack():  # in some releases the modes come later, and count calls
                return operator.overload(*args, **kwargs)
            return _through_layers(operator, args, kwargs)

    def enter(self) -> None:
        if self._modules != len(sys.modules):  # an import may have brought some
            self._register_new_operators()
            self._modules = len(sys.modules)
        torch._C._dispatch_tls_set_dispatch_key_included(self._key, True)

    def leave(self) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(self._key, False)


class _Mode(TorchDispatchMode):
    """For a recipe with a mode of its own, which may stand in for hardware. It has the other formulas already."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = described(func) if isinstance(func, OpOverload) else None
        return _through_layers(operator, args, kwargs or {}) if operator else func(*args, **kwargs or {})

    def enter(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def leave(self) -> None:
        """Modes that began later may still be on."""
        stack = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in reversed(stack):
            if mode is not self:
                torch._C._push_on_torch_dispatch_stack(mode)


@functools.cache
def _free_key() -> _Key | None:
    key = torch._C._parse_dispatch_key(_KEY_NAME)
    return None if key is None or torch._C._dispatch_has_backend_fallback(key) else _Key(key)


# From the hardware up.
_layers: list[Layer] = []
_routes: list[_Key | _Mode] = []
_calls = 0


def call_number() -> int:
    """Of the operator that is running. A layer's repeats of it have the same."""
    return _calls


def intercept(layer: Layer, *, as_hardware: bool = False) -> Callable[[], None]:
    """Sends this thread's operators through ``layer``, and those of its backward passes. Returns what ends that.

    What a layer computes itself meets no layer. One that acts ``as_hardware`` lies beneath the others.
    """
    if not _layers:
        _routes.append(_Mode() if torch._C._len_torch_dispatch_stack() else _free_key() or _Mode())
        _routes[-1].enter()
    _layers.insert(0 if as_hardware else len(_layers), layer)

    def stop() -> None:
        _layers.remove(layer)
        if not _layers:
            _routes.pop().leave()

    return stop


def watch_custom_functions(names: set[str]) -> Callable[[], None]:
    """Adds the name of each autograd function of a backward pass that may launch kernels past the dispatcher.

    Nothing says whether such a function may run twice: it may communicate, or count. Returns what ends the watch.
    """
    originals = {
        name: vars(BackwardCFunction)[name] for name in ("apply", "apply_boxed") if name in vars(BackwardCFunction)
    }

    def watching(original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(node: Any, *args: Any) -> Any:
            kind = node._forward_cls
            is_foreign = not kind.__module__.startswith(("torch.", "lightning_llmft.", "deepspeed.runtime."))
            if is_foreign or kind.__name__ == "CompiledFunction":
                names.add(kind.__name__)
            return original(node, *args)

        return apply

    def install(methods: Mapping[str, Callable[..., Any]]) -> None:
        for name, method in methods.items():
            setattr(BackwardCFunction, name, method)

    install({name: watching(original) for name, original in originals.items()})
    return functools.partial(install, originals)
