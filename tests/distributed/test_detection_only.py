"""DeepSpeed and manual optimization: detection, a stop that resumes, and a refusal that names the way out."""

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.utils.data import DataLoader

from lightning_llmft import (
    DualRecovery,
    Fault,
    FaultDetector,
    FaultInjector,
    Guard,
    UnrecoverableFault,
    UnsupportedSetup,
    latest_checkpoint,
)
from tests.distributed.strategies import expect, under
from tests.distributed.zero import prepare_rank
from tests.frameworks.loops import adam, batches, start
from tests.ranks import on_ranks
from tests.support import TinyLM, bits, fit, gradient_fault, sequences, weight_fault

pytestmark = pytest.mark.slow


class CpuDeepSpeed(DeepSpeedStrategy):
    """Lightning insists on a GPU. DeepSpeed's engine does not."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        import deepspeed

        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


class Manual(TinyLM):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def configure_optimizers(self):
        return self.optimizer()


def options_for(kind, precision):
    # Without dropout and shuffling, since this module does not save its generators.
    def without_dropout(model):
        for module in model.modules():
            module.p = 0.0
        return model

    options = under("ddp", steps=9, data=lambda: DataLoader(sequences(48), 8), use_distributed_sampler=True)
    if kind == "manual":
        return options | {"precision": precision, "make_model": lambda: without_dropout(Manual())}
    prepare_rank()

    def strategy():
        return CpuDeepSpeed(stage=kind, initial_scale_power=8, precision_plugin=DeepSpeedPrecision(precision))

    return options | {"make_model": lambda: without_dropout(TinyLM()), "strategy": strategy}


def weights(model):
    return bits([getattr(weight, "ds_tensor", weight) for weight in model.parameters()])


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        *((kind, "32-true") for kind in (1, 2, 3, "manual")),
        *((kind, precision) for kind in (2, "manual") for precision in ("bf16-mixed", "bf16-true", "16-mixed")),
    ],
)
@on_ranks(2)
def test_in_lightning(kind, precision):
    options = options_for(kind, precision)
    clean, watched = fit(**options), fit([FaultDetector()], **options)
    assert weights(watched.model) == weights(clean.model)
    expect([alarm for alarm in watched.alarms if alarm.severe], [])

    flipped = fit([FaultInjector([weight_fault(4, bits="sign", rank=1)]), FaultDetector()], **options)
    expect([(alarm.step, alarm.kind, alarm.rank) for alarm in flipped.alarms[:1]], [(4, "checksum", 1)])

    huge = Fault(step=6, site="activation", module="norm", corruption=lambda values, _: values / 0, rank=1)
    if precision != "16-mixed":  # where a huge gradient is a routine overflow
        huge = gradient_fault(6, bits="top_exponent", rank=1)
    with pytest.raises(
        UnrecoverableFault, match=r"step 6: on rank 1, the (loss|.*gradient.*blocks\.0\.mlp\.0)"
    ) as stop:
        fit([FaultInjector([huge]), FaultDetector(stop_on_alarm=True)], **options)
    expect(latest_checkpoint(".").name, stop.value.checkpoint.name)
    assert weights(fit([FaultDetector()], ckpt_path=stop.value.checkpoint, **options).model) == weights(clean.model)

    if kind != "manual":
        with pytest.raises(UnsupportedSetup, match=r"FSDP2.*stop_on_alarm=True"):
            fit([DualRecovery()], **options)


@pytest.mark.parametrize(("stage", "precision"), [(2, "no"), (3, "bf16")])
@on_ranks(2)
def test_deepspeed_under_guard(stage, precision):
    prepare_rank()

    def train(callbacks, resume=None):
        model = start()
        for module in model.modules():
            module.p = 0.0
        PartialState(cpu=True)  # or Accelerate would not see the other rank
        plugin = DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=2, gradient_clipping=0.5)
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 8
        accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision=precision, gradient_accumulation_steps=2)
        expect((accelerator.distributed_type, accelerator.num_processes), ("DEEPSPEED", 2))
        model, optimizer = accelerator.prepare(model, adam(model))
        guard = callbacks and Guard(accelerator, model, optimizer, callbacks)
        if resume:
            accelerator.load_state(str(resume))
        for batch in batches(8)[2 * guard.step if resume else 0 :]:
            with accelerator.accumulate(model):
                guard.backward(model, batch) if guard else accelerator.backward(model(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)

    clean, detector = train(None), FaultDetector(stop_on_alarm=True)
    assert train([detector]) == clean
    with pytest.raises(UnrecoverableFault, match="step 5: on rank 1") as stop:
        train([FaultInjector([gradient_fault(5, bits="top_exponent", rank=1)]), detector])
    assert train([detector], resume=latest_checkpoint(".")) == clean
    assert stop.value.checkpoint.is_dir()


@on_ranks(2)
def test_a_communication_hook_with_state_is_refused():
    class Compressed(TinyLM):
        def on_fit_start(self):
            self.trainer.model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)

    with pytest.raises(UnsupportedSetup, match="powerSGD_hook, whose state cannot be rewound"):
        fit([DualRecovery()], **under("ddp", Compressed))


@on_ranks(2)
def test_a_refusal_on_one_rank_reaches_all():
    with pytest.raises(UnsupportedSetup, match=r"On rank 1: .*host memory"):
        fit([DualRecovery(max_host_gb=1e-6 if torch.distributed.get_rank() else None)], **under("ddp"))
    with pytest.raises(ValueError, match="`rank` must be below 2"):
        fit([FaultInjector([Fault(step=1, site="loss", rank=2)])], **under("ddp"))
