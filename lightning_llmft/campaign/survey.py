"""A first, short run of the recipe, which finds the targets, the costs and whatever would make every trial fail."""

import functools
import resource
import time
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lightning_llmft.campaign.full_trials import digest
from lightning_llmft.campaign.plan import WHOLE_MODEL_SITES, resolve, values_of
from lightning_llmft.campaign.plan_checks import refusal
from lightning_llmft.campaign.protection import protection
from lightning_llmft.campaign.trial_runner import TrialRunner
from lightning_llmft.campaign.trials import Target
from lightning_llmft.errors import ConfigurationError
from lightning_llmft.faults.fault import Fault
from lightning_llmft.faults.targets import optimizer_tensors
from lightning_llmft.measure.index import TrainingState
from lightning_llmft.pytorch.modules import is_layer, main_output, matching, plain_name
from lightning_llmft.pytorch.products import has_products

_STEPS = 4


class _Survey(Callback):
    def __init__(self) -> None:
        self.called: dict[str, bool] = {}  # whether the output needs a gradient
        self.passes_gradient: set[str] = set()  # on to its input
        self.trained: set[int] = set()
        self.stateful: set[int] = set()
        self.seconds: list[float] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if (tensor := main_output(output)) is not None and tensor.numel():
                self.called[name] = self.called.get(name, False) or tensor.requires_grad
                if inputs and getattr(inputs[0], "requires_grad", False):
                    self.passes_gradient.add(name)

        for name, module in pl_module.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(functools.partial(note, plain_name(name)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self.trained.update(id(weight) for weight in pl_module.parameters() if weight.grad is not None)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step > len(self.seconds):
            if pl_module.device.type == "cuda":
                torch.cuda.synchronize()
            self.seconds.append(time.perf_counter() - self._started)
            self._started = time.perf_counter()
        if trainer.global_step == _STEPS:
            trainer.should_stop = True
            self.digest = digest(trainer)
            moments = Fault(step=0, site="optimizer_state")
            weights, optimizers = pl_module.parameters(), trainer.optimizers
            self.stateful = {id(weight) for weight in weights if optimizer_tensors(moments, weight, optimizers)}
            slots = TrainingState(pl_module, lambda: trainer.optimizers).slots()
            self.state_bytes = sum(slot.tensor.numel() * slot.tensor.element_size() for slot in slots.values())


def survey(runner: TrialRunner) -> dict[str, Any]:
    plan, problems = runner.plan, _check_corruptions(runner)
    surveys: list[_Survey] = []
    costs = {}
    for precision in dict.fromkeys(values_of(plan.faults.precisions)):
        started, module, seen = time.perf_counter(), runner.module(), _Survey()
        # Step trials repeat a step as a replay does, so they need its self-test too.
        asked = plan.protection | ({"recovery": True} if plan.step_trials else {})
        runner.fit(module, precision, [seen, *(protection(asked, seen) if plan.paired or plan.step_trials else ())])
        if len(seen.seconds) < _STEPS:
            raise ConfigurationError(f"the recipe stopped its own fit after {len(seen.seconds)} steps")
        if not surveys:
            targets = _targets(module, seen, plan.faults.modules, problems)
            size = sum(weight.numel() for weight in module.parameters())
        surveys.append(seen)
        if plan.full_trials:
            try:
                runner.held_out(module, precision)
            except ConfigurationError as error:
                problems.append(str(error))
        other = time.perf_counter() - started - sum(seen.seconds)
        costs[precision] = {"step": min(seen.seconds[1:]), "run": other}
    for site in values_of(plan.faults.sites):
        if targets is not None and site not in WHOLE_MODEL_SITES and not any(target.offers(site) for target in targets):
            cause = " (the optimizer keeps no state for them)" if site == "optimizer_state" else ""
            problems.append(
                f"`faults.sites` has {site}, which none of the chosen layers offers{cause}; list the others"
            )
    if problems:
        raise refusal(dict.fromkeys(problems))
    return {
        "targets": [asdict(target) for target in targets or ()],
        "parameters": size,
        "digest": surveys[0].digest,
        "seconds": costs,
        "state_bytes": max(seen.state_bytes for seen in surveys),
        "worker_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


def _targets(model: nn.Module, seen: _Survey, patterns: list[str], problems: list[str]) -> list[Target] | None:
    """A pattern selects the layers that match it, and those inside a module that does."""
    modules = {plain_name(name): module for name, module in model.named_modules()}
    prefixes: list[str] = [] if patterns else [""]
    known = len(problems)
    for pattern in patterns:
        try:
            prefixes += [f"{name}." for name in matching(filter(None, modules), pattern, "`faults.modules`")]
        except ConfigurationError as error:
            problems.append(str(error).rstrip("."))
    if len(problems) > known:
        return None
    targets = []
    counted: set[int] = set()
    for name, module in modules.items():
        if not (is_layer(module) and f"{name}.".startswith(tuple(prefixes))):
            continue
        own = {
            f"{name}.{key}".lstrip("."): weight
            for key, weight in module.named_parameters(recurse=False)
            if weight.is_floating_point() and weight.numel()
        }
        products = {
            "forward": name in seen.called,
            "input_grad": name in seen.passes_gradient,
            "weight_grad": name in seen.called
            and any(id(one) in seen.trained for one in own.values() if one.dim() > 1),
        }
        target = Target(
            name=name,
            size=sum(weight.numel() for weight in own.values() if id(weight) not in counted),
            has_output=bool(name) and name in seen.called,
            has_gradient=bool(name) and seen.called.get(name, False),
            parameters=list(own),
            trained=[key for key, weight in own.items() if id(weight) in seen.trained],
            stateful=[key for key, weight in own.items() if id(weight) in seen.stateful],
            products=[product for product, runs in products.items() if runs and name and has_products(module)],
        )
        counted.update(map(id, own.values()))
        if target.has_output or own:
            targets.append(target)
    return targets


def _check_corruptions(runner: TrialRunner) -> list[str]:
    problems = []
    for path in values_of(runner.plan.faults.corruptions):
        if "." in path:
            expected = f"`faults.corruptions`: {path}(values, generator) must return a tensor shaped like `values`"
            try:
                if getattr(resolve(path)(torch.ones(3), torch.Generator()), "shape", None) != (3,):
                    problems.append(expected)
            except Exception as error:  # the user's code
                problems.append(f"{expected}, but raised {error!r}")
    return problems
