"""How PyTorch's wrappers spread a model over ranks. The only place for their private attributes."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_llmft.pytorch.modules import plain_name
from lightning_llmft.pytorch.shards import is_distributed

_ZERO_AT_FIRST = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


def _instances(root: nn.Module, home: str, name: str) -> list[Any]:
    # A class that was never imported has no instances, and importing these takes seconds.
    kind = getattr(sys.modules.get(home), name, None)
    return [module for module in root.modules() if isinstance(module, kind)] if kind else []


class Parallelism:
    """Args:
        model: The user's module, from which names are taken.
        wrapper: What the framework calls in its place.

    Attributes:
        ddp, deepspeed: The wrapper of that kind, if there is one.
        fsdp1, fsdp2: The modules that are sharded as one unit.
        has_local_updates: Set by a loop that has updated without a reduce, as local SGD does.
        companions: The same for each model that the steps only read.
    """

    def __init__(self, model: nn.Module, wrapper: nn.Module | None = None, ranks: int = 1) -> None:
        root = model if wrapper is None else wrapper
        self._model, self._ranks = model, ranks
        self.ddp: Any = next((one for one in root.modules() if isinstance(one, DistributedDataParallel)), None)
        self.deepspeed: Any = next(iter(_instances(root, "deepspeed", "DeepSpeedEngine")), None)
        self.fsdp1 = _instances(root, "torch.distributed.fsdp", "FullyShardedDataParallel")
        self.fsdp2 = _instances(root, "torch.distributed.fsdp", "FSDPModule")
        self._has_dtensors = any(map(is_distributed, model.parameters()))
        self.has_local_updates = False
        self.companions: list[Parallelism] = []

    @property
    def name(self) -> str:
        kinds = {"DeepSpeed": self.deepspeed, "FSDP1": self.fsdp1, "FSDP2": self.fsdp2, "DDP": self.ddp}
        fallback = "tensor parallelism" if self._has_dtensors else "no wrapper"
        return next((name for name, found in kinds.items() if found), fallback)

    @property
    def reduces_gradients(self) -> bool:
        """Whether a rank's own gradient is gone by the end of the backward pass."""
        return bool(self.deepspeed) or (self._ranks > 1 and bool(self.ddp or self.fsdp1 or self.fsdp2))

    @property
    def reduces_in_place(self) -> bool:
        """Whether a rank's own gradient may be overwritten or gone as soon as it has arrived."""
        early = ("gradient_as_bucket_view", "static_graph", "_use_python_reducer", "_delay_all_reduce_params")
        return bool(self.deepspeed) or any(getattr(self.ddp, name, False) for name in early)

    @property
    def compresses_gradients(self) -> bool:
        """Whether the reduce may be something other than a plain average."""
        return bool(self.deepspeed or (self.ddp and self.ddp._comm_hooks) or any(one._comm_hook for one in self.fsdp1))

    @property
    def has_whole_replicas(self) -> bool:
        return self._ranks > 1 and self.name == "DDP" and not self._has_dtensors

    @property
    def settling_steps(self) -> int:
        """DDP regroups its buckets after these steps, which reorders sums of three or more terms."""
        if not self.ddp or (self.ddp.find_unused_parameters and not self.ddp.static_graph):
            return 0
        return 2 if self.ddp.static_graph else int(self._ranks > 2 and not self.ddp._has_rebuilt_buckets)

    @property
    def will_reduce(self) -> bool:
        """False within ``no_sync``."""
        return all(getattr(owner, name) for owner, name in self.switches() if name != "require_forward_param_sync")

    def switches(self) -> list[tuple[object, str]]:
        """The attributes that decide whether the next pass communicates."""
        of_ddp = ("require_backward_grad_sync", "require_forward_param_sync") if self.ddp else ()
        return [
            *((self.ddp, name) for name in of_ddp),
            *((unit, "_sync_gradients") for unit in self.fsdp1 if hasattr(unit, "_sync_gradients")),
            *((group, name) for group in self._fsdp2_groups() for name in ("reduce_grads", "all_reduce_grads")),
        ]

    def _fsdp2_groups(self) -> Iterator[Any]:
        for unit in self.fsdp2:
            state = unit._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from filter(None, groups)

    def reshard(self) -> None:
        """A forward pass with no backward leaves the root's weights gathered, in place of the shards."""
        for companion in self.companions:
            companion.reshard()
        for unit in self.fsdp2:
            unit.reshard()
        for handle in (unit._handle for unit in self.fsdp1 if unit._handle):
            if handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
                handle.reshard(True)
                handle.post_reshard()
                handle._prefetched = False

    def drop_unreduced(self) -> None:
        """Forgets what passes within ``no_sync`` have added up, out of the optimizer's sight."""
        for group in self._fsdp2_groups():
            group._partial_reduce_output = None
            for weight in group.fsdp_params:
                weight.unsharded_accumulated_grad = None
                if hasattr(weight, "_unsharded_param"):
                    weight._unsharded_param.grad = None
        for flat in (unit._handle.flat_param for unit in self.fsdp1 if unit._handle):
            if flat.grad is not None and flat.grad.shape != flat.shape:
                flat.grad = None

    def prepare_to_save(self, optimizers: Sequence[Optimizer]) -> None:
        """Saving shards makes an unused optimizer take an idle step, which would count in Adam's bias correction."""
        for optimizer in optimizers if self._has_dtensors else ():
            if not optimizer.state:
                from torch.distributed.checkpoint.state_dict import _init_optim_state

                optimizer.zero_grad()
                _init_optim_state(optimizer)
                for entry in optimizer.state.values():
                    for key in entry.keys() & _ZERO_AT_FIRST:
                        entry[key].zero_()

    def managed_attributes(self) -> dict[int, set[str]]:
        """By the id of each module: attributes that the wrapper swaps as it gathers and frees weights."""
        managed = {id(unit): set(vars(unit)) for unit in self.fsdp1}
        for flat in (unit._handle.flat_param for unit in self.fsdp1 if unit._handle):
            for info in (*flat._param_infos, *flat._shared_param_infos):
                managed.setdefault(id(info.module), set()).add(info.param_name)
        for companion in self.companions:
            managed |= companion.managed_attributes()
        return managed

    def stateful_comm_hook(self) -> str | None:
        hooks = self.ddp._comm_hooks if self.ddp else ()
        plain = (type(None), torch.distributed.ProcessGroup)
        return next((hook.__name__ for hook, state in hooks if not isinstance(state, plain)), None)

    def replica_key(self, name: str, weight: Tensor, device: torch.device) -> tuple[Hashable, Hashable] | None:
        """A kind of layout, and this rank's part in it. Ranks with equal keys hold the same values."""
        if self._ranks == 1 or self.fsdp1:
            return None
        if self.ddp and (name in self.ddp.parameters_to_ignore or self.stateful_comm_hook()):
            return None
        if self.deepspeed:
            # Master weights are plain tensors. From stage 1 up, each rank has another part of them and their moments.
            stage = self.deepspeed.zero_optimization_stage()
            return ("plain", ()) if stage == 0 or (stage < 3 and isinstance(weight, nn.Parameter)) else None
        # Tensor-parallel ranks each compute the gradient of a weight that they share, so kernel noise parts them.
        repeats = device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
        if not is_distributed(weight):
            return ("plain", ()) if self.has_whole_replicas or repeats else None
        whole: Any = weight
        mesh, copied = whole.device_mesh, [placement.is_replicate() for placement in whole.placements]
        if not repeats:
            is_hybrid = bool(self.fsdp2) and copied[:2] == [True, False]
            copied = [is_hybrid and not axis for axis in range(len(copied))]
        part = tuple(index for index, same in zip(mesh.get_coordinate(), copied, strict=True) if not same)
        return (mesh.mesh_dim_names, tuple(mesh.shape), tuple(copied)), part

    def modules_by_unit(self) -> dict[nn.Module | None, list[tuple[str, nn.Module]]]:
        """Each module with the prefix of its weights' names, under the unit that FSDP gathers it with, if any."""
        units = [*self.fsdp2, *(unit._fsdp_wrapped_module for unit in self.fsdp1)]
        named = [(plain_name(f"{path}.") if path else "", module) for path, module in self._model.named_modules()]
        # By id, since a torchmetric's hash changes with its state. Outer units come first, so the innermost wins.
        known = {id(module) for _, module in named}
        owners = {id(module): unit for unit in units if id(unit) in known for module in unit.modules()}
        members: dict[nn.Module | None, list[tuple[str, nn.Module]]] = {}
        for prefix, module in named:
            members.setdefault(owners.get(id(module)), []).append((prefix, module))
        return members

    def watch_weights(self, found: Callable[[str, Tensor], None], hooks: ExitStack) -> None:
        """Calls ``found`` with each tensor that autograd will give this rank's own gradient.

        Under FSDP that is a gathered copy, which is in place only once its unit's forward pass begins.
        """
        seen: dict[int, Tensor] = {}
        hooks.callback(seen.clear)

        def visit(modules: list[tuple[str, nn.Module]]) -> None:
            for prefix, module in modules:
                for key, weight in module._parameters.items():
                    if weight is not None and weight.requires_grad and id(weight) not in seen:
                        seen[id(weight)] = weight
                        found(prefix + key, weight)

        @torch.compiler.disable
        def on_forward(modules: list[tuple[str, nn.Module]], *_: Any) -> None:
            if torch.is_grad_enabled():
                visit(modules)

        for unit, modules in self.modules_by_unit().items():
            if unit is None:
                visit(modules)
            else:
                hooks.enter_context(unit.register_forward_pre_hook(functools.partial(on_forward, modules)))


def put_first(handle: RemovableHandle) -> RemovableHandle:
    """Makes a tensor's hook run before its others. Autograd reads them in the order of insertion."""
    hooks = handle.hooks_dict_ref()
    assert hooks is not None
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def on_own_gradient(weight: Tensor, use: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Calls ``use`` with the gradient that is about to be reduced. A tensor that it returns is sent in its place."""

    def accumulated(_: Tensor) -> None:
        if weight.grad is not None and (other := use(weight.grad)) is not None:
            weight.grad = other

    if not weight.is_leaf:  # a view of FSDP1's flat parameter
        return weight.register_hook(use)
    return weight.register_post_accumulate_grad_hook(accumulated)
