"""The variety of real recipes: models, optimizers, batches, checkpointing and compilation."""

import itertools

import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_llmft import DualRecovery, Fault, FaultInjector, LLMFTError
from tests.support import TinyLM, fit, gradient_fault, loader, recover, sequences, weight_fault

pytestmark = pytest.mark.slow

REPAIRS = [(6, "transient", "replay"), (12, "corrupt_state", "rollback")]


def check(faults=None, **options):
    run = recover(faults or [gradient_fault(6), weight_fault(12)], DualRecovery(audit_every=5), steps=14, **options)
    assert run.faults == REPAIRS
    return run


class Tied(TinyLM):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight


def test_tied_weights():
    run = check([gradient_fault(6), weight_fault(12, parameter="head.weight")], make_model=Tied)
    assert run.model.head.weight is run.model.embed.weight


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        lambda model: torch.optim.Adafactor(model.parameters()),
        lambda model: transformers.Adafactor(model.parameters(), lr=0.01, relative_step=False),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True),
        lambda model: torch.optim.Adam(model.parameters(), lr=torch.tensor(1e-3), amsgrad=True),
        lambda model: torch.optim.AdamW(
            [
                {"params": model.blocks.parameters(), "lr": 1e-2},
                {"params": model.head.parameters(), "betas": (0.5, 0.9)},
            ]
        ),
    ],
    ids=["sgd", "momentum", "adafactor", "adafactor-transformers", "fused", "tensor-rate", "groups"],
)
def test_optimizers(optimizer):
    check(make_model=type("Model", (TinyLM,), {"optimizer": optimizer}))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_unused_for_a_while(set_to_none):
    class Model(TinyLM):
        def __init__(self):
            super().__init__()
            self.never, self.sometimes = nn.Linear(2, 2), nn.Parameter(torch.ones(()))

        def loss(self, batch):
            return super().loss(batch) * (self.sometimes if self.global_step % 4 == 3 else 1)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=set_to_none)

    check(make_model=Model)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients():
    class Sparse(TinyLM):
        def __init__(self):
            super().__init__()
            self.embed.sparse = True

        def optimizer(self):
            return torch.optim.Adagrad(self.parameters(), lr=0.05)

    check([gradient_fault(6, parameter="embed.weight"), weight_fault(12)], make_model=Sparse, accumulate_grad_batches=2)


@pytest.mark.parametrize("how", ["new-group", "flag"])
@pytest.mark.filterwarnings("ignore:.*eval mode")
def test_layers_unfrozen_mid_run(how):
    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.blocks[1])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1 and how == "flag":
                self.make_trainable(module.blocks[1])
            elif epoch == 1:
                self.unfreeze_and_add_param_group(module.blocks[1], optimizer)

    class Model(TinyLM):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters()) if how == "flag" else self.optimizer()

    run = check(make_model=Model, others=lambda: [Unfreeze()])
    assert run.model.blocks[1].norm.weight in run.trainer.optimizers[0].state


def transformer(family, lora=False, checkpointing=None):
    sizes = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    wider = {"intermediate_size": 64, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = {
        "gpt2": lambda: transformers.GPT2Config(**sizes),
        "llama": lambda: transformers.LlamaConfig(**sizes, **wider),
        "mixtral": lambda: transformers.MixtralConfig(**sizes, **wider, num_local_experts=4, output_router_logits=True),
    }[family]

    class Model(TinyLM):
        def __init__(self):
            super(TinyLM, self).__init__()
            self.lr, self.model = 3e-3, transformers.AutoModelForCausalLM.from_config(config())
            if checkpointing:
                self.model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
            if lora:
                self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=4, lora_dropout=0.1))
            self.train()

        def loss(self, batch):
            return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    return Model


@pytest.mark.parametrize(
    ("model", "trained", "stored"),
    [
        (("gpt2",), "*.c_fc.weight", "*.wte.weight"),
        (("llama",), "*.down_proj.weight", "*.q_proj.weight"),
        (("llama", True), "*.lora_B.*", "*.base_layer.weight"),
        (("mixtral",), "*.experts.down_proj", "*.experts.gate_up_proj"),
    ],
    ids=["gpt2", "llama", "lora", "mixtral"],
)
def test_transformers(model, trained, stored):
    faults = [gradient_fault(6, parameter=trained, count=5), weight_fault(12, parameter=stored)]
    check(faults, make_model=transformer(*model))


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("base_layer", "layers.1.self_attn.v_proj was"),
        ("lora_B.default", "layers.1.self_attn.v_proj was"),
        ("lora_dropout.default", "the loss was nan"),
    ],
)
def test_a_fault_in_an_unprobed_part_of_an_adapter_shows_further_on(part, reason):
    fault = Fault(step=6, site="activation", module=f"*.1.self_attn.v_proj.{part}", bits=30, count=5)
    run = recover([fault], steps=8, make_model=transformer("llama", lora=True))
    assert run.faults == [(6, "transient", "replay")]
    assert reason in run.alarms[0].reason


@pytest.mark.parametrize("site", ["activation", "activation_grad"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant, site):
    class Checkpointed(TinyLM):
        def forward(self, tokens):
            hidden = self.embed(tokens)
            for block in self.blocks:
                hidden = checkpoint(block, hidden, use_reentrant=reentrant)
            return self.head(self.norm(hidden))

    fault = Fault(step=6, site=site, module="blocks.0.mlp.0", bits=30, count=6)
    assert len(check([fault, weight_fault(12)], make_model=Checkpointed).flips) == 7


class Unlogged(TinyLM):
    """Lightning's own `self.log` does not compile."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    validation_step = training_step


def compiled(part, backend):
    def make():
        if part == "module":
            return torch.compile(Unlogged(), backend=backend)
        model = TinyLM()
        model.blocks = torch.compile(model.blocks, backend=backend, fullgraph=True)
        return model

    return make


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("part", "backend", "site"),
    [
        ("blocks", "aot_eager", "activation"),
        ("blocks", "aot_eager", "activation_grad"),
        ("module", "aot_eager", "activation"),
        ("blocks", "inductor", "weight_grad"),
    ],
)
def test_torch_compile(part, backend, site):
    fault = Fault(step=6, site=site, module="blocks.0.mlp.0", bits=30, count=6)
    check([fault, weight_fault(12)], make_model=compiled(part, backend), validation=loader(1, shuffle=False))


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_compiled_model_gets_no_more_graphs():
    def graphs(callbacks):
        torch.compiler.reset()
        found = []

        def backend(graph, _):
            found.append(len(graph.graph.nodes))
            return graph.forward

        fit(callbacks, compiled("blocks", backend), steps=4)
        return found

    assert graphs([DualRecovery(audit_every=2)]) == graphs([]) != []


@pytest.mark.usefixtures("_fresh_compiler")
def test_an_injection_that_compiled_code_passes_over_raises():
    def make():
        model = compiled("blocks", "eager")()
        model.blocks._orig_mod[0].unused = nn.Linear(2, 2)
        return model

    with pytest.raises(LLMFTError, match="cannot strike"):
        fit([FaultInjector([Fault(step=2, site="activation", module="*.unused")])], make)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return itertools.islice(enumerate(sequences(80)), worker.id, None, worker.num_workers)


def as_dict(ids, tokens):
    return {"ids": ids, "tokens": tokens, "names": [f"sample {number}" for number in ids.tolist()]}


def as_tuple(ids, tokens):
    return ids, (tokens,)


def as_encoding(ids, tokens):
    return transformers.BatchEncoding({"ids": ids, "tokens": tokens})


@pytest.mark.parametrize("pack", [as_dict, as_tuple, as_encoding])
def test_batches_of_any_shape_that_the_step_destroys(pack):
    def collate(samples):
        ids, rows = zip(*samples, strict=True)
        return pack(torch.tensor(ids), torch.stack(rows)[:, : 9 + ids[0] % 7])

    class Destructive(TinyLM):
        def __init__(self):
            super().__init__()
            self.seen = []

        def training_step(self, batch, batch_idx):
            ids, tokens = (batch[0], batch[1][0]) if pack is as_tuple else (batch["ids"], batch.pop("tokens"))
            self.seen += ids.tolist()
            return self.loss(tokens.add_(1).remainder_(48))

    def data():
        return DataLoader(Stream(), batch_size=4, num_workers=2, collate_fn=collate)

    run = check(make_model=Destructive, data=data, accumulate_grad_batches=2)
    assert sorted(run.model.seen[:80]) == list(range(80))
    assert run.model.seen[80:] == run.model.seen[:32]
