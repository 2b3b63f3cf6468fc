"""Mild faults in a forward pass, which only activation checkpointing's second pass can show."""

import random

import lightning as L
import pytest
import torch
import transformers
from torch.utils.checkpoint import CheckpointError, checkpoint

from lightning_llmft import DualRecovery, FaultDetector, UnrecoverableFault
from tests.distributed.strategies import under
from tests.operators import erring, flip_last_bits, zero_some
from tests.ranks import on_ranks
from tests.support import TinyLM, assert_same, events, fit, recover

REPAIRED = [(3, "transient", "replay")]
both_kinds = pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])


def checkpointed(reentrant=False):
    class Checkpointed(TinyLM):
        def forward(self, tokens):
            hidden = self.embed(tokens)
            for block in self.blocks:
                hidden = checkpoint(block, hidden, use_reentrant=reentrant)
            return self.head(self.norm(hidden))

    return Checkpointed


def at(*counts, step=3):
    return lambda now, count: now == step and count in counts


def logged(name):
    return [event["regions"] for event in events() if event["event"] == name]


@both_kinds
@pytest.mark.parametrize(("count", "region"), [(0, "blocks.0"), (2, "blocks.1")], ids=["first pass", "second pass"])
def test_a_fault_is_repaired(reentrant, count, region):
    run = recover(erring("gelu", at(count)), make_model=checkpointed(reentrant), steps=5)
    assert run.faults == REPAIRED
    assert [(alarm.kind, alarm.severe) for alarm in run.alarms] == [("recompute", True)]
    assert f"region {region} differ, first in the output of {region}.mlp.1" in run.alarms[0].reason


def test_the_detector_alone_reports_and_changes_nothing():
    device, options = erring("gelu", at(0)), {"make_model": checkpointed(), "steps": 5}
    run = fit([device(), FaultDetector()], **options)
    assert [(alarm.step, alarm.kind) for alarm in run.alarms] == [(3, "recompute")]
    assert_same(run, fit([device()], **options))
    with pytest.raises(UnrecoverableFault, match="The last good state, before step 3"):
        fit([device(), FaultDetector(stop_on_alarm=True)], **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}], ids=str)
def test_a_fault_in_the_replay_too(options):
    first_of_replay = 4 * options.get("accumulate_grad_batches", 1)
    device = erring("gelu", at(0, first_of_replay + 1), lambda result: result.view(-1)[:4].fill_(4))
    assert recover(device, make_model=checkpointed(), steps=5, **options).faults == REPAIRED


def test_a_fault_of_round_off_size_is_repaired_without_blame():
    run = recover(erring("gelu", at(0), flip_last_bits), make_model=checkpointed(), steps=5)
    assert (run.incidents, run.alarms, logged("recomputed_again")) == ([], [], [["blocks.0"]])


@pytest.mark.slow
def test_a_fault_within_the_backward_passs_noise_is_repaired():
    noise = torch.Generator()

    class Noisy(checkpointed()):
        def loss(self, batch):
            (loss := super().loss(batch)).register_hook(lambda one: one * (1 + 1e-2 * torch.rand((), generator=noise)))
            return loss

    device = erring("gelu", at(0), lambda result: result.view(-1)[0].add_(0.05))
    run = fit([device(), FaultDetector(), DualRecovery()], make_model=Noisy, steps=5)
    assert any(event["event"] == "noise" for event in events())
    assert run.faults == REPAIRED


@both_kinds
def test_a_recipe_that_begins_to_keep_state_is_not_blamed(reentrant):
    class Drifting(torch.nn.GELU):
        drift = shift = 0.0

        def forward(self, hidden):
            self.shift += self.drift
            return super().forward(hidden) + self.shift

    class Model(checkpointed(reentrant)):
        def __init__(self):
            super().__init__()
            self.blocks[1].mlp[1] = Drifting()

        def on_train_batch_start(self, batch, index):
            self.blocks[1].mlp[1].drift = 0.01 * (index >= 3)

    run = fit([FaultDetector(), DualRecovery()], make_model=Model, steps=7)
    assert (run.incidents, run.alarms, logged("unrepeatable_regions")) == ([], [], [["blocks.1"]])
    assert_same(run, fit(make_model=Model, steps=7))


def test_leftovers_in_padding_blame_nobody():
    leftovers = iter([0.0] * 8 + [7.0] + [0.0] * 100)  # the allocator's, which no rewind reaches

    class Padded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = torch.nn.GELU()

        def forward(self, hidden):
            return self.activation(torch.nn.functional.pad(hidden, (0, 1), value=next(leftovers)))[..., :-1]

    class Model(checkpointed()):
        def __init__(self):
            super().__init__()
            self.blocks[1].mlp[1] = Padded()

    run = fit([FaultDetector(), DualRecovery()], make_model=Model, steps=5)
    assert (run.faults, logged("recomputed_again")) == ([], [["blocks.1"]])


def test_pythons_random_numbers_raise_no_alarm():
    class Jittered(torch.nn.GELU):
        def forward(self, hidden):
            return super().forward(hidden) * (1 + (random.random() < 0.3))

    class Model(checkpointed()):
        def __init__(self):
            super().__init__()
            self.blocks[1].mlp[1] = Jittered()

    assert [alarm for alarm in fit([FaultDetector()], make_model=Model, steps=12).alarms if alarm.severe] == []


@pytest.mark.slow
def test_a_device_that_errs_somewhere_else_in_each_attempt_stops_the_run():
    device = erring("gelu", at(0, 5, 8, 13))
    with pytest.raises(UnrecoverableFault, match="No two of 4 attempts agree"):
        fit([device(), FaultDetector(), DualRecovery()], make_model=checkpointed(), steps=5)


def transformer(family, reentrant=False, lora=False, **options):
    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, num_attention_heads=2, num_key_value_heads=2)

    class Model(TinyLM):
        def __init__(self):
            L.LightningModule.__init__(self)
            self.lr, self.model = 3e-3, transformers.AutoModelForCausalLM.from_config(config, **options)
            enable = getattr(self.model, "activation_checkpointing_enable", None)
            (enable or self.model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
            if lora:
                import peft  # slow to import, and each rank would

                self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=4, target_modules=["down_proj"]))
            self.train()

        def loss(self, batch):
            return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    return Model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({}, "the product of model.model.layers.0.mlp.down_proj"),
        pytest.param({"reentrant": True}, "output of model.model.layers.0.mlp.down_proj", marks=pytest.mark.slow),
        pytest.param({"lora": True}, "layers.0.mlp.down_proj.base_layer", marks=pytest.mark.slow),
    ],
    ids=["non-reentrant", "reentrant", "lora"],
)
def test_the_last_product_of_a_llama_layer(model, reason):
    run = recover(erring("mm", at(6)), make_model=transformer("llama", **model), steps=5)
    assert run.faults == REPAIRED
    assert reason in run.alarms[0].reason
    assert "Recomputed activations are compared" in events()[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_experts_with_a_noisy_scatter_add_in_one_pass_of_ten(reentrant):
    model = transformer("mixtral", reentrant, experts_implementation="eager")
    noise = erring("index_add_", lambda step, count: step % 5 == 4 and count < 8, flip_last_bits)
    run = fit([noise(), FaultDetector(), DualRecovery()], make_model=model, steps=21, precision="bf16-true")
    assert run.faults == []
    assert not any(alarm.severe for alarm in run.alarms)
    assert recover(erring("mm", at(6)), make_model=model, steps=5).faults == REPAIRED


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_the_rank_at_fault_is_named(layout):
    device = erring("gelu", lambda *now: at(0)(*now) and torch.distributed.get_rank() == 1, zero_some)
    run = recover(device, **under(layout, checkpointed()) | {"steps": 5})
    assert run.faults == REPAIRED
    assert run.callback(DualRecovery).incidents[0].rank == 1


class Routed(checkpointed()):
    """Only the tokens with a positive score reach an expert, so the shapes depend on the values."""

    class Expert(torch.nn.GELU):
        def forward(self, hidden):
            hidden = super().forward(hidden).flatten(0, 1)
            chosen = (hidden[:, 0] > 0).nonzero()[:, 0]
            return hidden.index_add(0, chosen, hidden[chosen].sin() / hidden[chosen, :1]).unflatten(0, (8, -1))

    def __init__(self):
        super().__init__()
        self.blocks[0].mlp[1] = self.Expert()


def reroute(result):
    result[..., 0] = 1


@pytest.mark.parametrize(
    ("count", "options"),
    [(0, {}), pytest.param(3, {}, marks=pytest.mark.slow), (0, {"accumulate_grad_batches": 2})],
    ids=["first pass", "second pass", "early in the window"],
)
def test_a_fault_that_changes_the_routing_is_repaired(count, options):
    device, options = erring("gelu", at(count), reroute), {"make_model": Routed, "steps": 5, **options}
    with pytest.raises(CheckpointError):
        fit([device(), FaultDetector()], **options)
    run = fit([device(), FaultDetector(), DualRecovery()], **options)
    assert (run.faults, [alarm.kind for alarm in run.alarms]) == (REPAIRED, ["recompute"])
    assert_same(run, fit(**options))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_no_rank_is_left_waiting_by_another_routing(layout):
    device = erring("gelu", lambda *now: at(0)(*now) and torch.distributed.get_rank() == 1, reroute)
    run = fit([device(), FaultDetector(), DualRecovery()], **under(layout, Routed) | {"steps": 5})
    assert (run.faults, run.callback(DualRecovery).incidents[0].rank) == (REPAIRED, 1)
    assert_same(run, fit(**under(layout, Routed) | {"steps": 5}))


def test_a_recipe_whose_shapes_never_repeat_gets_pytorchs_error():
    class Model(checkpointed()):
        def on_train_batch_start(self, batch, index):
            if index == 3:
                self.blocks[0].mlp[1].forward = lambda hidden: (
                    hidden + torch.ones(next(sizes)).requires_grad_().sin()[0]
                )

    sizes, recovery = iter(range(1, 100)), DualRecovery()
    with pytest.raises(CheckpointError, match="different metadata"):
        fit([FaultDetector(), recovery], make_model=Model, steps=5)
    assert recovery.incidents == []
