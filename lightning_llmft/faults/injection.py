"""Faulty hardware, played through tensor hooks."""

import functools
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_llmft.core.compiled import compiled_modules
from lightning_llmft.core.errors import UnsupportedSetup
from lightning_llmft.core.outputs import with_main_output
from lightning_llmft.faults import targets
from lightning_llmft.faults.fault import MODULE_SITES, PARAMETER_SITES, Fault, Flip
from lightning_llmft.faults.strike import Strike
from lightning_llmft.faults.tap import close_tap, open_tap, tap


class Injection:
    """Strikes a model on a clock of its own.

    ``tick`` moves the clock once for each new micro-batch. ``begin_pass`` is called whenever a forward pass
    starts, for whatever reason, so re-executed steps meet the hardware as it is now.
    """

    def __init__(
        self,
        faults: Sequence[Fault],
        seed: int,
        model: nn.Module,
        optimizers: list[Optimizer],
        earlier: Sequence[Flip],
        on_flips: Callable[[list[Flip]], None],
    ) -> None:
        self._faults = faults
        self._seed = seed
        self._model = model
        self._optimizers = optimizers
        self._on_flips = on_flips
        self._step, self._micro_batch, self._attempt = -1, 0, 0
        self._armed: list[Strike] = []
        self._hooks = ExitStack()
        self._pass_hooks = ExitStack()
        self._reached: set[str] = set()
        self._modules = {
            index: targets.modules_for(fault, model) for index, fault in enumerate(faults) if fault.site in MODULE_SITES
        }
        for fault in faults:
            if fault.site in PARAMETER_SITES:
                targets.parameters_for(fault, model)  # a bad pattern fails now, not hours into the run
        self._compiled = compiled_modules(model) if self._modules else set()
        self._strikes = self._resume(earlier)

    def install(self) -> None:
        """Must precede the model's first call: compiled code ignores hooks that come later."""
        tapped = {name: module for modules in self._modules.values() for name, module in modules.items()}
        if self._compiled.intersection(tapped.values()):
            # Cached code from another fit has other hooks, or none, built in.
            torch.compiler.reset()
            self._hooks.callback(torch.compiler.reset)
        for name, module in tapped.items():
            key = open_tap(functools.partial(self._at_module, name))
            self._hooks.callback(close_tap, key)
            self._hooks.callback(module.register_forward_hook(self._output_hook(name, module, key)).remove)
        for optimizer in self._optimizers:
            self._hooks.callback(optimizer.register_step_post_hook(self._after_update).remove)

    def remove(self) -> None:
        self.disarm()
        self._hooks.close()

    def tick(self, step: int) -> None:
        self._micro_batch = self._micro_batch + 1 if step == self._step else 0
        self._attempt = -1
        if step != self._step:
            self._strikes = [strike for strike in self._strikes if _lasts(strike)]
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
        self._armed = [strike for strike in self._strikes if self._is_due(strike)]
        for strike in list(self._armed):
            if strike.fault.site in MODULE_SITES:
                strike.target = strike.draw("target").choice(list(self._modules[strike.index]))
            elif strike.fault.site in ("weight", "optimizer_state"):
                self._strike_stored(strike)
            elif strike.fault.site == "weight_grad" and (weight := self._parameter(strike)) is not None:
                handle = weight.register_hook(functools.partial(self._at_gradient, strike))
                self._pass_hooks.callback(handle.remove)

    def end_forward(self, loss: Tensor | None) -> Tensor | None:
        for strike in self._armed:
            module = self._modules.get(strike.index, {}).get(strike.target)
            if module in self._compiled and strike.target not in self._reached and strike.fault.site == "activation":
                raise UnsupportedSetup(
                    f"Fault ({strike.fault}) cannot strike: the compiled model did not call the hook on "
                    f"{strike.target}. Choose a module that this step runs, or inject without torch.compile."
                )
        for strike in self._due_at("loss") if loss is not None else []:
            assert loss is not None
            loss = loss.clone()
            strike.target = "loss"
            self._flip(strike, loss, "loss")
        return loss

    def disarm(self) -> None:
        self._armed = []
        self._reached.clear()
        self._pass_hooks.close()

    def _resume(self, earlier: Sequence[Flip]) -> list[Strike]:
        """Transient faults that struck before a checkpoint stay spent; lasting ones stay broken."""
        self._spent = {(flip.fault, flip.step) for flip in earlier}
        lasting = []
        for index, step in sorted(self._spent):
            if self._faults[index].kind != "transient" and self._arises(index, step):
                lasting.append(self._new_strike(index, step))
                lasting[-1].has_struck = True
        return lasting

    def _arises(self, index: int, step: int) -> bool:
        fault = self._faults[index]
        if fault.rate is None:
            return fault.step == step
        return random.Random(f"{self._seed}/{index}/{step}/arises").random() < fault.rate

    def _new_strike(self, index: int, step: int) -> Strike:
        return Strike(self._faults[index], index, step, key=f"{self._seed}/{index}/{step}")

    def _is_due(self, strike: Strike) -> bool:
        fault, now = strike.fault, (self._step, self._micro_batch, self._attempt)
        start = (strike.step, fault.micro_batch, fault.attempt)
        if fault.kind == "transient":
            # The update comes after the window's last pass, however many passes there are.
            waits = fault.site == "update" and now > start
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
        if candidates and strike.target not in candidates:
            strike.target = strike.draw("target").choice(list(candidates))
        return candidates.get(strike.target)

    def _strike_stored(self, strike: Strike) -> None:
        if (weight := self._parameter(strike)) is None:
            return
        if strike.fault.site == "optimizer_state" or strike.fault.state is not None:
            state = targets.optimizer_tensors(strike.fault, weight, self._optimizers)
            key = strike.draw("state").choice(list(state))
            self._flip(strike, state[key], f"{strike.target}[{key}]")
        else:
            self._flip(strike, weight, strike.target)

    def _output_hook(self, name: str, target: nn.Module, key: int) -> Callable[[nn.Module, Any, Any], Any]:
        def hook(module: nn.Module, _: Any, output: Any) -> Any:
            # A deep copy of the model shares this hook, and is not the hardware under test.
            if module is target and (torch.compiler.is_compiling() or self._is_aimed_at(name)):
                return with_main_output(output, lambda tensor: tap(tensor, key, False))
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
        self._flip(strike, struck._values() if struck.is_sparse else struck, strike.target)
        return struck

    def _after_update(self, *_: Any) -> None:
        for strike in self._due_at("update"):
            self._armed.remove(strike)  # once a pass, even with several optimizers
            self._strike_stored(strike)

    def _flip(self, strike: Strike, tensor: Tensor, target: str) -> None:
        place: dict[str, Any] = {
            "fault": strike.index,
            "step": self._step,
            "micro_batch": self._micro_batch,
            "attempt": self._attempt,
            "site": strike.fault.site,
            "target": target,
            "dtype": str(tensor.dtype).removeprefix("torch."),
        }
        if changes := strike.corrupt(tensor):
            self._on_flips([Flip(**place, **change._asdict()) for change in changes])


def _lasts(strike: Strike) -> bool:
    return strike.fault.kind != "transient"
