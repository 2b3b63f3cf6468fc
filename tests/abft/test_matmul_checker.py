import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_llmft import DualRecovery, Fault, FaultDetector, FaultInjector, MatmulChecker, UnrecoverableFault
from lightning_llmft.finetune import CausalLM
from tests.abft.passes import PRODUCTS
from tests.distributed.strategies import blamed, expect, under
from tests.frameworks.loops import FRAMEWORKS
from tests.ranks import on_ranks
from tests.support import TinyLM, assert_same, bits, fit, make_trainer, recover, sequences, weight_fault

pytestmark = pytest.mark.slow


def small_fault(product, step=3, **fields):
    """Doubles a few elements, which no statistic shows."""
    fields = {"module": "blocks.0.mlp.2", "count": 4, "corruption": lambda values, _: 2 * values} | fields
    return Fault(step=step, site="matmul", product=product, **fields)


def held_out():
    return DataLoader(sequences(16, seed=1), batch_size=4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
def test_it_is_harmless(precision, backend):
    options = {"precision": precision, "steps": 12, "accumulate_grad_batches": 2, "validation": held_out()}
    run = fit([MatmulChecker()], **options)
    assert_same(run, fit(**options))
    assert run.callback(MatmulChecker).detections == [] and not any(alarm.kind == "matmul" for alarm in run.alarms)
    assert not any("forward" in vars(module) for module in run.model.modules())


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_a_loss_scalers_overflows_are_no_mismatches():
    run = fit([MatmulChecker(), DualRecovery()], precision="16-mixed", init_scale=2.0**24, steps=10)
    assert run.count("scaler_overflows") and run.incidents == run.callback(MatmulChecker).detections == []


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_fault_that_statistics_miss_is_repaired(product, precision, backend):
    faults, options = [small_fault(product, micro_batch=0)], {"steps": 6, "precision": precision}
    assert fit([FaultInjector(faults), FaultDetector()], **options).alarms == []
    assert bits(fit([FaultInjector(faults)], **options).state()) != bits(fit(**options).state())
    run = recover(faults, others=lambda: [MatmulChecker()], accumulate_grad_batches=2, **options)
    assert (run.incidents, [alarm.kind for alarm in run.alarms]) == ([(3, "transient", "replay")], ["matmul"])
    assert [(one.layer, one.product) for one in run.callback(MatmulChecker).detections] == [("blocks.0.mlp.2", product)]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}, {"activation_checkpointing": True}], ids=str)
def test_conv1d_lora_and_checkpointing(product, options):
    def data():
        return DataLoader([{"input_ids": row, "labels": row} for row in sequences(32)], batch_size=4)

    layer = "*.1.mlp.c_fc.lora_B.default" if "lora_rank" in options else "*.1.mlp.c_fc"
    fault = small_fault(product, module=layer, count=20)
    run = recover(
        [fault], others=lambda: [MatmulChecker()], make_model=lambda: CausalLM("tiny", **options), data=data, steps=5
    )
    assert run.incidents == [(3, "transient", "replay")]


class Convolved(TinyLM):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Conv1d(self.embed.embedding_dim, self.embed.embedding_dim, 3, padding=2)

    def forward(self, tokens):
        return self.head(self.blocks(self.mix(self.embed(tokens).mT)[..., :-2].mT))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_convolution(product, precision):
    fault = small_fault(product, module="mix", count=40)
    run = recover([fault], others=lambda: [MatmulChecker()], make_model=Convolved, precision=precision, steps=5)
    assert run.incidents == [(3, "transient", "replay")]
    assert [(one.layer, one.product) for one in run.callback(MatmulChecker).detections] == [("mix", product)]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}], ids=str)
def test_experts(product, options):
    def data():
        return DataLoader([{"input_ids": row, "labels": row} for row in sequences(32)], batch_size=4)

    fault, model = small_fault(product, module="*.1.mlp.experts", count=20), lambda: CausalLM("tiny-mixtral", **options)
    run = recover([fault], others=lambda: [MatmulChecker()], make_model=model, data=data, steps=5)
    assert run.incidents == [(3, "transient", "replay")]
    first = run.callback(MatmulChecker).detections[0]
    assert (first.layer, first.product) == ("model.model.layers.1.mlp.experts", product)


def test_reentrant_checkpointing_and_a_rollback():
    class Recomputed(TinyLM):
        def forward(self, tokens):
            return self.head(checkpoint(self.blocks, self.embed(tokens), use_reentrant=True))

    faults = [small_fault("input_grad"), weight_fault(12)]
    run = recover(faults, others=lambda: [MatmulChecker()], make_model=Recomputed, validation=held_out(), steps=22)
    assert run.faults == [(3, "transient", "replay"), (12, "corrupt_state", "rollback")]


def test_a_product_that_stays_wrong_is_not_blamed_on_the_data():
    stuck = small_fault("forward", kind="permanent", corruption=lambda values, _: values + 1)
    with pytest.raises(UnrecoverableFault, match=r"product of blocks\.0\.mlp\.2 missed.*persistent"):
        fit([FaultInjector([stuck]), MatmulChecker(), DualRecovery()])


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@pytest.mark.parametrize("scheme", ["global", "auto"])
def test_outside_training_it_repairs_by_itself(stage, scheme):
    class Model(TinyLM):
        def test_step(self, batch, _):
            self.log("loss", self.loss(batch))

        def predict_step(self, batch):
            return self(batch[:1, :2])

    def run(*callbacks):
        torch.manual_seed(0)
        return bits(getattr(make_trainer(callbacks), stage)(Model(), held_out()))

    fault, checker = Fault(step=2, site="matmul", module="head", bits=30), MatmulChecker(scheme=scheme)
    assert run(FaultInjector([fault])) != run()
    assert run(FaultInjector([fault]), checker) == run(MatmulChecker(scheme=scheme))
    assert [(one.layer, one.repaired) for one in checker.detections] == [("head", True)]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
@on_ranks(2)
def test_on_several_ranks(layout):
    faults = [small_fault(product, 3 + number, rank=1) for number, product in enumerate(PRODUCTS)]
    run = recover(faults, others=lambda: [MatmulChecker()], **under(layout, steps=12, validation=held_out()))
    expect(blamed(run), [(step, "transient", 1) for step in (3, 4, 5)])


@pytest.mark.parametrize("framework", ["accelerate", "fabric", "transformers"])
@on_ranks(1)
def test_in_the_other_frameworks(framework):
    train, faults = FRAMEWORKS[framework], [small_fault("weight_grad")]
    clean = train(None)
    assert train([FaultInjector(faults), DualRecovery()]).differences(clean)
    expect(train([FaultInjector(faults), DualRecovery(), MatmulChecker()]).differences(clean), [])


def test_a_wrong_product_that_never_reaches_the_gradients_is_transient():
    class Wasteful(TinyLM):
        def loss(self, batch):
            self.head(self.embed(batch))
            return super().loss(batch)

    fault = Fault(step=3, site="matmul", module="head", bits=30)
    run = fit([FaultInjector([fault]), MatmulChecker(), DualRecovery()], Wasteful, steps=5)
    assert run.incidents == [(3, "transient", "replay")]
    assert_same(run, fit([], Wasteful, steps=5))


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_averaged_weights_that_are_swapped_out_are_no_fault():
    class Sampling(TinyLM):
        def on_validation_end(self):
            self(sequences(2))

    checker, held_out = MatmulChecker(), DataLoader(sequences(8), 8)
    run = fit([callbacks.EMAWeightAveraging(decay=0.5), checker], Sampling, validation=held_out, steps=20)
    assert run.trainer.global_step == 20 and not checker.detections
