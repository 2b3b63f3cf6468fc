"""Faulty hardware, played through tensor hooks."""

import functools
import random
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_llmft.errors import ConfigurationError, UnsupportedSetup
from lightning_llmft.faults import targets
from lightning_llmft.faults.device import BadDevice
from lightning_llmft.faults.fault import MODULE_SITES, PARAMETER_SITES, SITES, Fault, Flip
from lightning_llmft.faults.strike import Strike
from lightning_llmft.faults.tap import open_tap, strike_product, tap
from lightning_llmft.measure.copies import is_packed
from lightning_llmft.measure.scan import inner_tensors
from lightning_llmft.pytorch.collectives import Collectives
from lightning_llmft.pytorch.modules import compiled_modules, with_main_output
from lightning_llmft.pytorch.parallelism import Parallelism, on_own_gradient, put_first
from lightning_llmft.pytorch.shards import local, map_local


class Injection:
    """Strikes a model on a clock of its own.

    ``tick`` moves the clock once for each new micro-batch. ``begin_pass`` is called whenever a forward pass
    starts, for whatever reason, so re-executed steps meet the hardware as it is now. Every rank runs the same
    hooks, so that all build the same graph, and only one changes bits.

    Attributes:
        struck: The faults that have struck here, or that are not this injection's to report.
    """

    def __init__(
        self,
        faults: Sequence[Fault],
        seed: int,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        parallelism: Parallelism,
        collectives: Collectives,
        earlier: Sequence[Flip],
        on_flips: Callable[[list[Flip]], None],
        sites: Collection[str] = SITES,
    ) -> None:
        self._faults, self._sites = faults, sites
        self._seed = seed
        self._model = model
        self._optimizers = optimizers
        self._parallelism, self._collectives = parallelism, collectives
        active = {index: fault for index, fault in enumerate(faults) if fault.site in sites}
        self.struck = {flip.fault for flip in earlier} | (set(range(len(faults))) - active.keys())
        self._bad_devices = {index: fault for index, fault in active.items() if fault.is_bad_device}
        self._on_flips = on_flips
        self._step, self._micro_batch, self._attempt = -1, 0, 0
        self._armed: list[Strike] = []
        self._resting: list[Strike] = []
        self._hooks = ExitStack()
        self._pass_hooks = ExitStack()
        self._reached: set[str] = set()
        self._modules = {
            index: targets.modules_for(fault, model) for index, fault in active.items() if fault.site in MODULE_SITES
        }
        self._products = {
            index: targets.products_for(fault, model) for index, fault in active.items() if fault.site == "matmul"
        }
        parallelism.reshard()
        for fault in active.values():
            self._check_ranks(fault)
            if fault.site in (*PARAMETER_SITES, "communication"):
                targets.parameters_for(fault, model)  # a bad pattern fails now, not hours into the run
        self._aliases = targets.tied_names(model)
        self._compiled = compiled_modules(model) if self._modules else set()
        self._strikes = self._resume(earlier)
        in_operators = [fault for fault in active.values() if fault.site == "operator"]
        if in_operators and compiled_modules(model):
            raise UnsupportedSetup(
                f"Fault ({in_operators[0]}) cannot strike: compiled code runs kernels of its own in place of "
                "operators. Choose another site, or inject without torch.compile."
            )
        self._device = BadDevice(self._flip) if in_operators else None

    def _check_ranks(self, fault: Fault) -> None:
        size, parallelism = self._collectives.size, self._parallelism
        if fault.rank is not None and fault.rank >= size:
            raise ConfigurationError(f"Fault ({fault}): `rank` must be below {size}, the number of ranks in this job.")
        if fault.site == "communication" and (parallelism.deepspeed or not parallelism.reduces_gradients):
            raise UnsupportedSetup(f"Fault ({fault}) needs gradients that DDP or FSDP reduces over two or more ranks.")

    def install(self) -> None:
        """Must precede the model's first call: compiled code ignores hooks that come later."""
        tapped = {name: module for modules in self._modules.values() for name, module in modules.items()}
        if self._compiled.intersection(tapped.values()):
            # Cached code from another fit has other hooks, or none, built in.
            torch.compiler.reset()
            self._hooks.callback(torch.compiler.reset)
        for name, module in tapped.items():
            key = open_tap(functools.partial(self._at_module, name), self._hooks)
            self._hooks.callback(module.register_forward_hook(self._output_hook(name, module, key)).remove)
        for optimizer in self._optimizers:
            if not hasattr(optimizer, "_optimizer_step_post_hooks"):
                name = type(optimizer).__name__
                raise UnsupportedSetup(f"FaultInjector needs step hooks, so {name} must call `Optimizer.__init__`.")
            self._hooks.callback(optimizer.register_step_post_hook(self._after_update).remove)

    def remove(self) -> None:
        self.disarm()
        self._hooks.close()

    def tick(self, step: int) -> None:
        self._micro_batch = self._micro_batch + 1 if step == self._step else 0
        self._attempt = -1
        if step != self._step:
            self._strikes = [strike for strike in self._strikes if strike.fault.kind != "transient"]
            known = {strike.index for strike in self._strikes if strike.step == step}
            self._strikes += [
                self._new_strike(index, step)
                for index in range(len(self._faults))
                if self._arises(index, step) and index not in known and (index, step) not in self._spent
            ]
        self._step = step

    def begin_pass(self) -> None:
        self.disarm()
        self._attempt += 1
        self._parallelism.reshard()
        self._armed = [strike for strike in self._strikes if self._is_due(strike)]
        # An intermittent fault keeps its hooks while it rests, or their copies would look like a recipe that varies.
        self._resting = [strike for strike in self._strikes if strike not in self._armed and _rests_in_hooks(strike)]
        self._armed += self._resting + self._errors_of_bad_devices()
        self.struck.update(strike.index for strike in self._armed if not strike.is_here)
        for strike in list(self._armed):
            if strike.fault.site in MODULE_SITES:
                strike.target = strike.draw("target").choice(list(self._modules[strike.index]))
            elif strike.fault.site == "matmul":
                strike.target = strike.draw("target").choice(list(layers := self._products[strike.index]))
                at_product = functools.partial(self._at_product, strike)
                layer, draw = layers[strike.target], strike.draw("weight")
                strike_product(
                    layer, strike.fault.product, at_product, draw, self._pass_hooks, has_begun=not strike.target
                )
            elif strike.fault.site in ("weight", "optimizer_state"):
                self._strike_stored(strike)
            elif strike.fault.site in ("weight_grad", "communication") and self._parameter(strike) is not None:
                self._parallelism.watch_weights(functools.partial(self._hook_gradient, strike), self._pass_hooks)
        if self._device:
            in_operators = [strike for strike in self._armed if strike.fault.site == "operator"]
            self._device.begin_pass(in_operators, is_live=self._attempt == 0)

    def _errors_of_bad_devices(self) -> list[Strike]:
        """Drawn for this pass alone, so that a replay meets the device afresh."""
        moment, strikes = f"{self._step}/{self._micro_batch}/{self._attempt}", []
        for index, fault in self._bad_devices.items():
            chance = random.Random(f"{self._seed}/{index}/{moment}/arises").random()
            if self._step >= (fault.step or 0) and chance < (fault.rate or 0):
                strikes.append(self._new_strike(index, self._step, moment))
        return strikes

    def _hook_gradient(self, strike: Strike, name: str, weight: Tensor) -> None:
        if name not in self._aliases.get(strike.target, [strike.target]):
            return
        if strike.fault.site == "weight_grad":
            handle = weight.register_hook(functools.partial(self._at_gradient, strike))
            handle = handle if weight.is_leaf else put_first(handle)
        else:
            handle = on_own_gradient(weight, functools.partial(self._at_reduce, strike))
        self._pass_hooks.callback(handle.remove)

    def _at_product(self, strike: Strike, result: Tensor) -> None:
        if not strike.spent:
            self._flip(strike, result, strike.target)

    def _at_reduce(self, strike: Strike, gradient: Tensor) -> Tensor | None:
        def strike_result() -> None:
            if (weight := self._parameter(strike)) is not None and weight.grad is not None:
                self._flip(strike, weight.grad, strike.target)

        if strike.spent or not self._parallelism.will_reduce:
            return None
        if strike.fault.stage == "before_reduce":
            # What the rank has computed stays right: only what it sends is wrong.
            sent = gradient if self._parallelism.reduces_in_place else gradient.clone()
            self._flip(strike, sent, strike.target)
            return sent
        # Queued from the queue, so that it runs after the callback in which DDP or FSDP awaits the result.
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(lambda: later(strike_result))
        return None

    def end_forward(self, loss: Tensor | None) -> Tensor | None:
        if self._device:
            self._device.end_forward()
        for strike in self._armed:
            module = self._modules.get(strike.index, {}).get(strike.target)
            if module in self._compiled and strike.target not in self._reached and strike.fault.site == "activation":
                raise UnsupportedSetup(
                    f"Fault ({strike.fault}) cannot strike: the compiled model did not call the hook on "
                    f"{strike.target}. Choose a module that this step runs, or inject without torch.compile."
                )
        if loss is None:
            return None
        for strike in self._due_at("loss"):
            loss = loss.clone()
            strike.target = "loss"
            self._flip(strike, loss, "loss")
        return loss

    def end_pass(self) -> None:
        """After the backward pass. Faults in the reduce and the update stay armed."""
        if self._device:
            self._device.end_pass()

    def disarm(self) -> None:
        if self._device:
            self._device.disarm()
        self._armed = []
        self._reached.clear()
        self._pass_hooks.close()

    def _resume(self, earlier: Sequence[Flip]) -> list[Strike]:
        """Transient faults that struck before a checkpoint stay spent; lasting ones stay broken."""
        self._spent = {(flip.fault, flip.step) for flip in earlier}
        operators = {(flip.fault, flip.step): flip.target for flip in earlier if flip.site == "operator"}
        lasting = []
        for index, step in sorted(self._spent):
            if self._faults[index].kind != "transient" and self._arises(index, step):
                lasting.append(self._new_strike(index, step))
                lasting[-1].has_struck, lasting[-1].target = True, operators.get((index, step), "")
        return lasting

    def _arises(self, index: int, step: int) -> bool:
        fault = self._faults[index]
        if fault.site not in self._sites or fault.is_bad_device:
            return False
        if fault.rate is None:
            return fault.step == step
        return random.Random(f"{self._seed}/{index}/{step}/arises").random() < fault.rate

    def _new_strike(self, index: int, step: int, moment: str | None = None) -> Strike:
        fault, key = self._faults[index], f"{self._seed}/{index}/{moment or step}"
        # Every error of a bad device is on that one device.
        draw = random.Random(f"{self._seed}/{index}/rank" if fault.is_bad_device else f"{key}/rank")
        rank = draw.randrange(self._collectives.size) if fault.rank is None else fault.rank
        return Strike(fault, index, step, key, rank, self._collectives)

    def _is_due(self, strike: Strike) -> bool:
        fault, now = strike.fault, (self._step, self._micro_batch, self._attempt)
        start = (strike.step, fault.micro_batch, fault.attempt)
        if fault.kind == "transient":
            # The update, and under `no_sync` the reduce, come with the window's last pass.
            waits = fault.site in ("update", "communication") and now > start
            waits = waits and (fault.site == "update" or self._attempt == fault.attempt)
            return not strike.spent and (now == start or waits)
        if fault.kind == "intermittent" and strike.has_struck:
            return now >= start and strike.draw(f"recurs/{now}").random() < fault.probability
        return now >= start

    def _due_at(self, site: str) -> list[Strike]:
        return [strike for strike in self._armed if strike.fault.site == site and not strike.spent]

    def _parameter(self, strike: Strike) -> Tensor | None:
        fault, candidates = strike.fault, targets.parameters_for(strike.fault, self._model)
        if fault.site != "weight":
            candidates = {name: weight for name, weight in candidates.items() if weight.requires_grad}
        if fault.site == "optimizer_state" or fault.state is not None:
            candidates = {
                name: weight
                for name, weight in candidates.items()
                if targets.optimizer_tensors(fault, weight, self._optimizers)
            }
        if fault.site != "weight_grad" and (fault.site != "communication" or fault.stage == "after_reduce"):
            # FSDP1 may leave a rank no part of a parameter.
            candidates = {name: weight for name, weight in candidates.items() if _part_of(weight).numel()}
        if candidates and strike.target not in candidates:
            strike.target = strike.draw("target").choice(list(candidates))
        return candidates.get(strike.target)

    def _strike_stored(self, strike: Strike) -> None:
        if (weight := self._parameter(strike)) is None:
            return
        if strike.fault.site == "optimizer_state" or strike.fault.state is not None:
            state = targets.optimizer_tensors(strike.fault, weight, self._optimizers)
            key = strike.draw("state").choice(list(state))
            self._flip(strike, _codes_of(state[key]), f"{strike.target}[{key}]")
        else:
            self._flip(strike, _codes_of(_part_of(weight)), strike.target)

    def _output_hook(self, name: str, target: nn.Module, key: int) -> Callable[[nn.Module, Any, Any], Any]:
        def hook(module: nn.Module, _: Any, output: Any) -> Any:
            # A deep copy of the model shares this hook, and is not the hardware under test.
            if module is target and (torch.compiler.is_compiling() or self._is_aimed_at(name)):
                return with_main_output(output, lambda whole: map_local(whole, lambda part: tap(part, key, False)))
            return output

        return hook

    def _is_aimed_at(self, name: str) -> bool:
        return any(strike.target == name and strike.fault.site in MODULE_SITES for strike in self._armed)

    def _at_module(self, name: str, tensor: Tensor, is_gradient: bool) -> None:
        self._reached.add(name)
        for strike in self._due_at("activation_grad" if is_gradient else "activation"):
            if strike.target == name:
                self._flip(strike, tensor, name)

    def _at_gradient(self, strike: Strike, gradient: Tensor) -> Tensor:
        if strike.spent:
            return gradient
        struck = gradient.clone()
        self._flip(strike, struck, strike.target)
        return struck

    def _after_update(self, *_: Any) -> None:
        for strike in self._due_at("update"):
            self._armed.remove(strike)  # once a pass, even with several optimizers
            self._strike_stored(strike)

    def _flip(self, strike: Strike, tensor: Tensor, target: str) -> bool:
        if strike in self._resting:
            return False
        if changes := strike.corrupt(tensor._values() if tensor.is_sparse else tensor):
            self.struck.add(strike.index)
            when: dict[str, Any] = {"step": self._step, "micro_batch": self._micro_batch, "attempt": self._attempt}
            flip = functools.partial(Flip, fault=strike.index, site=strike.fault.site, rank=strike.rank, target=target)
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._on_flips([flip(dtype=dtype, **when, **change._asdict()) for change in changes])
        return bool(changes)


def _rests_in_hooks(strike: Strike) -> bool:
    return strike.fault.kind == "intermittent" and strike.has_struck and strike.fault.site != "operator"


def _codes_of(tensor: Tensor) -> Tensor:
    """A subclass that packs its values into several tensors is struck in the largest."""
    return max(inner_tensors(tensor), key=Tensor.numel) if is_packed(local(tensor)) else tensor


def _part_of(weight: Tensor) -> Tensor:
    """What this rank stores of a parameter. ZeRO 3 keeps that beside it."""
    return local(getattr(weight, "ds_tensor", weight))
