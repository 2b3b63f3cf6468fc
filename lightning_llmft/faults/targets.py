"""From a fault's patterns to the modules and parameters that it may strike."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.fault import MODULE_SITES, Fault
from lightning_llmft.pytorch.modules import is_layer, matching, plain_name
from lightning_llmft.pytorch.products import has_products

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def modules_for(fault: Fault, model: nn.Module) -> dict[str, nn.Module]:
    modules = {plain_name(name): module for name, module in model.named_modules() if name}
    if fault.module is None:
        return {name: module for name, module in modules.items() if is_layer(module)}
    found = {name: modules[name] for name in matching(modules, fault.module, "Fault: `module`")}
    # Containers such as ModuleList are never called, so they have no output to strike.
    never_called = _CONTAINERS if fault.site in MODULE_SITES else ()
    if called := {name: module for name, module in found.items() if not isinstance(module, never_called)}:
        return called
    raise ConfigurationError(
        f"Fault: `module` {fault.module!r} matches only containers, which have no output. "
        f"Name a module inside, as in {f'{fault.module}.*'!r}."
    )


def products_for(fault: Fault, model: nn.Module) -> dict[str, nn.Module]:
    """The layers with products that match, or lie inside a module that does."""
    layers = {plain_name(name): module for name, module in model.named_modules() if has_products(module)}
    if fault.module is not None:
        inside = {inner for module in modules_for(fault, model).values() for inner in module.modules()}
        layers = {name: module for name, module in layers.items() if module in inside}
    if not layers:
        raise ConfigurationError(f"Fault ({fault}): there is no nn.Linear, convolution or stack of experts to strike.")
    return layers


def parameters_for(fault: Fault, model: nn.Module) -> dict[str, Tensor]:
    """Candidates by name. A tied parameter answers to each of its names, and counts once."""
    known = {plain_name(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
    names = list(known) if fault.parameter is None else matching(known, fault.parameter, "Fault: `parameter`")
    if fault.module is not None:
        prefixes = tuple(f"{name}." for name in modules_for(fault, model))
        names = [name for name in names if name.startswith(prefixes)]
    floats = [name for name in names if known[name].is_floating_point()]
    # Patterns that select nothing but a quantised weight's codes mean those.
    first_names = {id(known[name]): name for name in reversed(floats or (names if fault.site == "weight" else []))}
    if not first_names:
        raise ConfigurationError(f"Fault ({fault}): the patterns select no floating-point parameter.")
    return {name: known[name] for name in reversed(first_names.values())}


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """Every name of each parameter, by each of them."""
    names: dict[int, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight), []).append(plain_name(name))
    return {name: every for every in names.values() for name in every}


def optimizer_tensors(fault: Fault, weight: Tensor, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """The optimizer's tensors for ``weight`` that the fault may strike. Counters and codes only when it names them."""
    state = {
        str(key): value
        for optimizer in optimizers
        for key, value in optimizer.state.get(weight, {}).items()
        if isinstance(value, Tensor)
    }
    floats = {key: value for key, value in state.items() if value.is_floating_point()}
    if fault.state is None:
        return {key: value for key, value in floats.items() if value.dim() > 0 or weight.dim() == 0}
    keys = matching(state, fault.state, "Fault: `state`") if state else []
    return {key: floats[key] for key in keys if key in floats} or {key: state[key] for key in keys}
