"""TRL's GRPO, whose loss is a sum of advantages of both signs, and so lies near 0."""

import pytest
import torch
from datasets import Dataset

from lightning_llmft import Fault, FaultDetector, FaultInjector, attach
from lightning_llmft.finetune.tiny import byte_tokenizer, tiny_model
from tests.frameworks.loops import arguments

pytestmark = pytest.mark.slow


def severe_alarms(reward, faults=(), **options):
    from trl import GRPOConfig, GRPOTrainer

    torch.manual_seed(0)
    tiny_model("tiny-llama").save_pretrained("base")
    sizes = {"max_steps": 40, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    settings = GRPOConfig(**arguments(**sizes, bf16=False, gradient_accumulation_steps=1, **options))
    rows = Dataset.from_list([{"prompt": f"Row {n}:"} for n in range(64)])
    trainer = GRPOTrainer("base", reward, settings, train_dataset=rows, processing_class=byte_tokenizer())
    attach(trainer, callbacks=[detector := FaultDetector(), *[FaultInjector(faults)] * bool(faults)])
    trainer.train()
    return [(alarm.step, alarm.reason) for alarm in detector.alarms if alarm.severe]


def dense(completion_ids, **_):
    return [float(sum(token % 2 for token in tokens)) for tokens in completion_ids]


def sparse(completion_ids, trainer_state, **_):
    """Most groups earn the same reward, so that they have no advantages."""
    return dense(completion_ids) if trainer_state.global_step in (1, 20, 33) else [0.0] * len(completion_ids)


@pytest.mark.parametrize("reward", [dense, sparse])
@pytest.mark.parametrize("options", [{}, {"beta": 0.04, "loss_type": "grpo"}], ids=["defaults", "kl"])
def test_a_healthy_run_raises_no_severe_alarm(reward, options):
    assert severe_alarms(reward, **options) == []


def test_a_large_fault_still_raises_one():
    fault = Fault(step=30, site="weight_grad", parameter="*.0.mlp.up_proj.weight", bits="top_exponent")
    assert severe_alarms(dense, [fault])[0][0] == 30
