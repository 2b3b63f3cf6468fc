"""Which parts of a model ``torch.compile`` has taken over."""

from torch import nn


def compiled_modules(model: nn.Module) -> set[nn.Module]:
    """Modules that were compiled, with everything inside them. Compiled free functions cannot be seen."""
    return {inner for module in model.modules() if _is_compiled(module) for inner in module.modules()}


def _is_compiled(module: nn.Module) -> bool:
    own = vars(module)
    return (
        "_orig_mod" in module._modules
        or own.get("_compiled_call_impl") is not None
        or hasattr(own.get("forward", getattr(type(module), "forward", None)), "_torchdynamo_orig_callable")
    )
