"""DeepSpeed's engine: where it keeps the state, and how a step is taken back. The only place for its private names."""

import weakref
from collections.abc import Callable
from importlib.metadata import version
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_llmft.integrations import sources
from lightning_llmft.measure.index import Slot, TensorIndex, TrainingState
from lightning_llmft.pytorch.modules import plain_name
from lightning_llmft.pytorch.registers import Register

TESTED_VERSION = "0.20.3"
# What stage 3 counts on each module, as it gathers and frees the weights.
MODULE_INTERNALS = frozenset(
    {"applied_pre_backward_ref_cnt", "ds_grads_remaining", "ds_recompute_parameters", "ds_inflight_param_registry"}
    | {"_external_params", "_original_parameters", "ds_external_parameters", "all_parameters"}
    | {"pre_bwd_fn", "post_bwd_fn"}
)

_STAGE_1_AND_2, _STAGE_3, _BF16 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SWITCHES = ("inside_no_sync_ctxt", "_is_gradient_accumulation_boundary")
_ENGINE_NAMES = (*_COUNTERS, *_SWITCHES, "losses", "_step_applied", "lr_scheduler", "_config.zero_config")
# By the class that wraps the optimizer: its list of the model's weights, and what else is used of it.
_WRAPPERS = {
    _STAGE_1_AND_2: "bit16_groups cpu_offload loss_scaler overflow micro_step_id averaged_gradients all_grad_tensors "
    "params_in_partition single_partition_of_fp32_groups _hp_optimizer_states_linked",
    _STAGE_3: "fp16_groups offload_optimizer loss_scaler overflow averaged_gradients fp32_partitioned_groups_flat "
    "persistent_parameters _partition_all_parameters _offload_boundary_param_ids _offload_grad_written_ids",
    _BF16: "bf16_groups overflow fp32_groups_gradients _hp_optimizer_states_linked",
    "FP16_Optimizer": "fp16_groups overflow loss_scale_config",
    "FP16_UnfusedOptimizer": "fp16_groups overflow loss_scale_config",
}
_OFFLOADED_IDS = (
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "_offload_unpublished_param_ids",
)
_OFFLOAD_NAMES = ("grad_position", "get_param_id", "reset_cpu_buffers")

# Each by the path to it from the engine, with the test for a value that recovery cannot follow.
_REFUSED: dict[str, tuple[str, Callable[[Any], object]]] = {
    "pipeline parallelism": ("pipeline_parallelism", bool),
    "MoE layers or `expert_parallel`": ("has_moe_layers", bool),
    "`tensor_parallel.autotp_size`": ("_config.tensor_parallel_config.autotp_size", lambda size: size > 1),
    "sequence or model parallelism (`mpu`)": ("mpu", lambda mpu: mpu is not None),
    "`offload_optimizer.device: nvme`": ("_config.zero_config.offload_optimizer.device", lambda to: to == "nvme"),
    "`offload_param.device: nvme`": ("_config.zero_config.offload_param.device", lambda to: to == "nvme"),
    "`offload_optimizer.ratio`": ("_config.zero_config.offload_optimizer.ratio", lambda ratio: ratio < 1),
    "`offload_optimizer.super_offload`": ("_config.zero_config.offload_optimizer.super_offload", bool),
    "`zero_hpz_partition_size` (ZeRO++)": ("_config.zero_config.zero_hpz_partition_size", lambda size: size > 1),
    **{
        f"`zero_quantized_{part}` (ZeRO++)": (f"_config.zero_config.zero_quantized_{part}", bool)
        for part in ("weights", "nontrainable_weights", "gradients")
    },
    "`zenflow`": ("_config.zero_config.zenflow", bool),
    "`reflow`": ("_config.zero_config.reflow", bool),
    "`torch_autocast` in float16": ("_config.torch_autocast_dtype", lambda dtype: dtype == torch.float16),
    "`quantization.subchannel`": ("_config.quantization_config.subchannel.enabled", bool),
    "`compile.deepcompile`": ("_config.compile_config.deepcompile", bool),
    "`data_efficiency`": ("_config.data_efficiency_enabled", bool),
    "`hybrid_engine`": ("_config.hybrid_engine.enabled", bool),
    "`flops_profiler`": ("_config.flops_profiler_config.enabled", bool),
    "`autotuning`": ("_config.autotuning_config.enabled", bool),
}
_ABSENT = object()


def _find(owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        return _ABSENT


def _kind(engine: Any) -> str:
    """Of the optimizer's wrapper. Stage 0 in float32 has none."""
    return "" if engine.optimizer is engine.basic_optimizer else type(engine.optimizer).__name__


def _offloads(engine: Any) -> bool:
    return any(getattr(engine.optimizer, name, False) for name in ("cpu_offload", "offload_optimizer"))


def _inner(engine: Any) -> Any:
    return engine.optimizer.optimizer if _kind(engine) else engine.optimizer


def _missing_names(engine: Any) -> list[str]:
    kind = _kind(engine)
    names = _WRAPPERS.get(kind, "").split()
    if _offloads(engine):
        names += _OFFLOAD_NAMES + ((*_OFFLOADED_IDS, "_wait_for_offload_copies") if kind == _STAGE_1_AND_2 else ())
    if type(_inner(engine)).__name__ == "DeepSpeedCPUAdam":
        names += ("optimizer.opt_id", "optimizer.ds_opt_adam.adam_update") if kind else ()
    return [
        path for path in (*_ENGINE_NAMES, *(f"optimizer.{name}" for name in names)) if _find(engine, path) is _ABSENT
    ]


def problems(engine: Any) -> list[str]:
    """Why steps of this engine cannot be taken back."""
    settings = ((name, _find(engine, path), is_refused) for name, (path, is_refused) in _REFUSED.items())
    if found := [name for name, value, is_refused in settings if value is not _ABSENT and is_refused(value)]:
        return [f"DeepSpeed with {' and '.join(found)}, whose state cannot be rewound: switch that off"]
    kind, inner = _kind(engine), _inner(engine)
    name, is_deepspeeds = type(inner).__name__, type(inner).__module__.startswith("deepspeed.")
    if kind and kind not in _WRAPPERS:
        return [f"DeepSpeed's {kind}, whose state cannot be rewound: use plain ZeRO, of any stage"]
    if missing := _missing_names(engine):
        return [
            f"DeepSpeed {version('deepspeed')}, whose engine lacks {', '.join(missing)}: install DeepSpeed "
            f"{TESTED_VERSION}, or upgrade lightning-llmft"
        ]
    # On a CPU, FusedAdam counts its steps in native code, for the whole process.
    if is_deepspeeds and name != "DeepSpeedCPUAdam" and (name != "FusedAdam" or engine.device.type != "cuda"):
        return [f"DeepSpeed's {name}, which hides its state: use one of PyTorch's optimizers, or `torch_adam: true`"]
    if name == "DeepSpeedCPUAdam" and inner not in _clocks and engine.get_global_grad_norm() is not None:
        return [f"a {name} that has stepped already, and hides what it has counted: protect it from its first step"]
    return []


class _Index(TensorIndex):
    """The optimizer holds master weights, which never get a gradient before the update."""

    def __init__(self, state: "DeepSpeedState", slots: dict[str, Slot]) -> None:
        super().__init__(state, slots)
        self._engine, self._kind = (engine := state.engine), _kind(engine)
        self._is_known = self._kind in _WRAPPERS and not _missing_names(engine)
        self._name_of = {id(weight): plain_name(name) for name, weight in state.model.named_parameters()}
        trainable = [weight for weight in state.model.parameters() if weight.requires_grad]
        self._groups = getattr(engine.optimizer, _WRAPPERS[self._kind].split()[0]) if self._is_known else [trainable]
        self._working = list(chain.from_iterable(self._groups))
        self._working_names = self._names_of(self._working)
        if self._is_known:
            self._trained_names, self._weights = self._working_names, self._working
        self.frozen.difference_update(self._working_names)
        self._parts: tuple[list[int], tuple[str, ...], list[Tensor], list[bool]] = [], (), [], []
        self._host_parts: tuple[tuple[str, ...], list[Tensor], list[Tensor]] | None = None

    def _names_of(self, weights: list[Tensor]) -> tuple[str, ...]:
        return tuple(self._name_of.get(id(weight), f"<{id(weight):x}>") for weight in weights)

    def has_aliases(self) -> bool:
        return False  # DeepSpeed's flat buffers hold every weight, and only its update writes through them

    def gradients(self) -> tuple[tuple[str, ...], list[Tensor], list[Tensor]]:
        """Once the window is complete, this rank's parts of the reduced gradients."""
        if not self._is_known:
            return super().gradients()
        optimizer = self._engine.optimizer
        if self._kind == _BF16:
            return self._working_names, self._working, list(chain.from_iterable(optimizer.fp32_groups_gradients))
        if self._kind not in (_STAGE_1_AND_2, _STAGE_3) or not self._engine.is_gradient_accumulation_boundary():
            return super().gradients()
        if _offloads(self._engine):
            return self._offloaded_gradients(optimizer)
        lists = [optimizer.averaged_gradients.get(number) or [] for number in range(len(self._groups))]
        if (lengths := list(map(len, lists))) != self._parts[0]:
            if not any(lengths):
                return (), [], []
            owners = optimizer.params_in_partition if self._kind == _STAGE_1_AND_2 else self._groups
            weights, is_real = [], []
            for parts, left in zip(lists, map(iter, owners), strict=True):
                found = [None if getattr(part, "_zero_padding", False) else next(left, None) for part in parts]
                weights += [weight for weight in found if weight is not None]
                is_real += [weight is not None for weight in found]
            self._parts = lengths, self._names_of(weights), weights, is_real
        return *self._parts[1:3], list(compress(chain.from_iterable(lists), self._parts[3]))

    def _offloaded_gradients(self, optimizer: Any) -> tuple[tuple[str, ...], list[Tensor], list[Tensor]]:
        if self._kind == _STAGE_1_AND_2:
            optimizer._wait_for_offload_copies()  # as the update is about to
        if self._host_parts is None:
            buffers, places = [master.grad for master in _masters(self._engine)], optimizer.grad_position
            weights = [weight for weight in self._working if optimizer.get_param_id(weight) in places]
            spans = (places[optimizer.get_param_id(weight)] for weight in weights)
            parts = [buffers[group].narrow(0, start, length) for group, *_, start, length in spans]
            self._host_parts = self._names_of(weights), weights, parts
        return self._host_parts


def _masters(engine: Any) -> list[Tensor]:
    name = "fp32_partitioned_groups_flat" if _kind(engine) == _STAGE_3 else "single_partition_of_fp32_groups"
    return getattr(engine.optimizer, name)


class DeepSpeedState(TrainingState):
    def __init__(self, model: nn.Module, engine: Any) -> None:
        self.engine, self.inner = engine, _inner(engine)
        super().__init__(model, lambda: [self.inner], wrapper_swaps_parameters=True)
        # Stage 3 lends the optimizer its master weights for the update alone.
        masters = getattr(engine.optimizer, "fp32_partitioned_groups_flat", None)
        self._master_group = {"params": masters} if masters else None

    def index(self) -> TensorIndex:
        if self._index is None or not self._index.is_current(self.all_optimizers, self.parameter_groups()):
            self._index = _Index(self, self._list_slots())
        return self._index

    def parameter_groups(self) -> list[dict[str, Any]]:
        if self._master_group is None:
            return super().parameter_groups()
        self._master_group["lr"] = max(group["lr"] for group in self.inner.param_groups)
        return [self._master_group]

    def model_slots(self) -> dict[str, Slot]:
        # Under stage 3 a parameter is empty or whole by turns. Its partition stays.
        return {
            name: Slot(slot.kind, part, vars(slot.tensor), "ds_tensor")
            if (part := getattr(slot.tensor, "ds_tensor", None)) is not None
            else slot
            for name, slot in super().model_slots().items()
        }


def loss_scale(engine: Any) -> Tensor:
    optimizer = engine.optimizer
    scaler = getattr(optimizer, "loss_scale_config", optimizer)
    return torch.tensor(float(getattr(optimizer, "loss_scale", None) or scaler.cur_scale))


class Rewinder:
    """What an engine without ``problems`` keeps from one pass to the next, beside the tensors of the state."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._optimizer, self._kind, self.inner = engine, engine.optimizer, _kind(engine), _inner(engine)
        self._buffers = [(master, master.grad) for master in _masters(engine)] if _offloads(engine) else []
        if type(self.inner).__name__ == "DeepSpeedCPUAdam" and self.inner not in _clocks:
            _clocks[self.inner] = _AdamClock(self.inner)

    def registers(self) -> list[Register]:
        """Without the last update's norm and overflow flag, which steps that run again leave as they should be."""
        engine, optimizer = self._engine, self._optimizer
        registers = [sources.attributes(engine, *_COUNTERS, *_SWITCHES)]
        if scaler := vars(optimizer).get("loss_scaler") or vars(optimizer).get("loss_scale_config"):
            registers.append(sources.attributes(scaler, *vars(scaler)))
        if engine.lr_scheduler is not None:
            registers.append(sources.whole(engine.lr_scheduler))
        if clock := _clocks.get(self.inner):
            registers.append(Register(lambda: clock.time, lambda time: clock.set(self.inner, time)))
        return registers

    def holds_gradients(self) -> bool:
        """Whether a pass has run since the last update."""
        optimizer = self._optimizer
        if self._kind == _STAGE_3:
            return bool(optimizer._offload_boundary_param_ids)
        if self._kind == _BF16:
            return any(part.any() for part in chain.from_iterable(optimizer.fp32_groups_gradients))
        held = [weight.grad for weight in self._engine.module.parameters()]
        if self._kind == _STAGE_1_AND_2:
            held += [*optimizer.averaged_gradients.values(), *optimizer.all_grad_tensors.values()]
            held += optimizer._offload_accumulated_param_ids if self._buffers else ()
        return any(one is not None for one in held)

    def drop_gradients(self) -> None:
        """``zero_grad`` alone leaves partitions that the next pass would add to."""
        engine, optimizer, kind = self._engine, self._optimizer, self._kind
        for master, buffer in self._buffers:
            master.grad = buffer
        engine.zero_grad()
        engine.losses = None
        if kind:
            optimizer.zero_grad()
        if kind == _STAGE_1_AND_2:
            optimizer.micro_step_id = -1
            for table in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
                table.update(dict.fromkeys(table))  # in place, since each weight's mapping refers to it
            for name in _OFFLOADED_IDS if self._buffers else ():
                setattr(optimizer, name, set())
        elif kind == _STAGE_3:
            optimizer._offload_grad_written_ids = set()
        if self._buffers:
            optimizer.reset_cpu_buffers()

    def leave_out_update(self) -> None:
        """Leaves the engine as a step that overflows does, so that the loop moves no scheduler."""
        self.drop_gradients()
        if self._kind:
            self._optimizer.overflow = True
        self._engine._step_applied = False

    def skip_update(self) -> None:
        engine = self._engine
        self.leave_out_update()
        engine.global_samples += engine.train_batch_size()
        engine.global_steps += 1
        engine.micro_steps += 1
        engine.skipped_steps += 1

    def follow_state(self) -> None:
        """Renews what the engine has derived from tensors that may have been put back. Every rank must call it."""
        optimizer = self._optimizer
        if self._kind == _STAGE_3:
            # Small weights stay gathered from one update to the next.
            optimizer._partition_all_parameters()
            if kept := optimizer.persistent_parameters:
                kept[0].all_gather(kept)
        elif vars(optimizer).get("_hp_optimizer_states_linked") and not any(self.inner.state.values()):
            # Views of moments that are gone would keep their memory.
            optimizer._hp_optimizer_states_linked = False
            for weight in self._engine.module.parameters():
                if mapping := getattr(weight, "_hp_mapping", None):
                    mapping.optim_fragment = None


def free_gathered(engine: Any) -> None:
    """Of a model that is only read. The engine's method of this name would also collect garbage."""
    if hasattr(engine.optimizer, "empty_partition_cache"):
        engine.optimizer.empty_partition_cache()


class _AdamClock:
    """DeepSpeedCPUAdam keeps the powers of its betas in native code, as running products.

    After a jump in the step count it calls ``pow``, which rounds otherwise. So this follows the count, and sets it back
    by idle updates: a jump to where the products began, then one step at a time.

    Attributes:
        time: The step at which the products began, the last step, and the betas.
    """

    def __init__(self, optimizer: Any) -> None:
        self.time = 0, 0, tuple(optimizer.defaults["betas"])
        optimizer.register_step_post_hook(self._count)  # for good, since the count outlasts a protected loop

    def _count(self, optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                (start, last, betas), step = self.time, int(optimizer.state[weight]["step"])
                goes_on = tuple(group["betas"]) == betas and step in (last, last + 1)
                self.time = start if goes_on else step, step, tuple(group["betas"])

    def set(self, optimizer: Any, time: tuple[int, int, tuple[float, ...]]) -> None:
        if time != self.time:
            (start, last, betas), idle = time, torch.zeros(4, 1).unbind()
            for step in (start + 2, *range(start, last + 1)):
                optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0.0, *betas, 1.0, 0.0, False, *idle)
            self.time = time


_clocks: weakref.WeakKeyDictionary[Any, _AdamClock] = weakref.WeakKeyDictionary()
