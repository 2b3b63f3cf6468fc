import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_llmft import ConfigurationError
from lightning_llmft.finetune import CausalLM, TextData
from lightning_llmft.integrations.lightning.private import fit_without_unpickling


@pytest.fixture
def data(tmp_path):
    """Four training batches an epoch, with responses of different lengths."""
    path = tmp_path / "pairs.csv"
    path.write_text("prompt,response\n" + "".join(f"{n},{'ab' * n}\n" for n in range(1, 13)))
    return lambda **options: TextData(path, **{"tokenizer": "tiny", "batch_size": 2, "held_out": 0.33, **options})


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", enable_checkpointing="callbacks" in options, **quiet, **options)


def fit(data, steps, name="tiny", ckpt_path=None, callbacks=None, **options):
    torch.manual_seed(0)
    module = CausalLM(name, learning_rate=1e-2, warmup_steps=2, **options)
    extra = {"callbacks": callbacks} if callbacks else {}
    fit_without_unpickling(trainer(max_steps=steps, **extra), module, data, ckpt_path=ckpt_path)
    return module


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def held_out_loss(module, data):
    return trainer().validate(module, data, verbose=False)[0]["val_loss"]


@pytest.mark.parametrize("name", ["tiny", "tiny-llama"])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_it_learns_and_from_pretrained_loads_the_result(data, tmp_path, name, lora_rank):
    module = fit(data(), 6, name, lora_rank=lora_rank)
    assert held_out_loss(module, data()) < held_out_loss(CausalLM(name), data()) - 0.1
    assert all(("lora_" in key or not lora_rank) == p.requires_grad for key, p in module.named_parameters())

    before = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    module.save_pretrained(tmp_path / "model")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    inputs = AutoTokenizer.from_pretrained(tmp_path / "model")("3\nabé", return_tensors="pt")
    assert inputs["input_ids"].tolist() == [module.tokenizer("3\nabé")["input_ids"]]
    torch.testing.assert_close(loaded(**inputs).logits, module.model.eval()(**inputs).logits)

    assert all(part.training for part in CausalLM(str(tmp_path / "model")).modules())
    with pytest.raises(ConfigurationError, match="exists already"):
        module.save_pretrained(tmp_path / "model")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_activation_checkpointing_recomputes_and_changes_nothing(data, lora_rank):
    module = fit(data(), 2, lora_rank=lora_rank, activation_checkpointing=True)
    assert_same_weights(module, fit(data(), 2, lora_rank=lora_rank))
    calls = []
    module.model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    module(next(iter(data().train_dataloader()))).backward()
    assert len(calls) == 2


def test_the_held_out_loss_does_not_depend_on_batching(data):
    module = CausalLM("tiny")
    assert held_out_loss(module, data(batch_size=1)) == pytest.approx(held_out_loss(module, data(batch_size=4)))


@pytest.mark.parametrize("stop", [2, 4, 5])
@pytest.mark.parametrize("every_n_train_steps", [None, 1])
def test_a_resumed_run_ends_with_the_same_bits(data, tmp_path, stop, every_n_train_steps):
    saver = ModelCheckpoint(tmp_path / "checkpoints", every_n_train_steps=every_n_train_steps)
    fit(data(), stop, callbacks=[saver])
    assert_same_weights(fit(data(), 9, ckpt_path=saver.best_model_path), fit(data(), 9))


def test_a_checkpoint_rebuilds_its_own_model_and_fits_no_other(data, tmp_path):
    saver = ModelCheckpoint(tmp_path / "checkpoints")
    module = fit(data(), 1, lora_rank=2, callbacks=[saver])
    assert_same_weights(CausalLM.load_from_checkpoint(saver.best_model_path), module)
    with pytest.raises(ConfigurationError, match="lora_rank 2, not 'tiny' with lora_rank 0"):
        fit(data(), 2, ckpt_path=saver.best_model_path)


def test_the_schedule_warms_up_then_decays():
    config = CausalLM("tiny", learning_rate=1.0, warmup_steps=2, decay_steps=2).configure_optimizers()
    rates = []
    for _ in range(6):
        rates.append(config["optimizer"].param_groups[0]["lr"])
        config["optimizer"].step()
        config["lr_scheduler"]["scheduler"].step()
    assert rates == pytest.approx([0.5, 1, 1, 0.55, 0.1, 0.1])


def test_data_that_does_not_suit_the_model_is_refused(data):
    unsuited = data(max_length=513)
    unsuited.tokenizer.add_tokens(["other"])
    with pytest.raises(ConfigurationError, match=r"at most 512 tokens.*pass tokenizer='tiny'"):
        fit(unsuited, 1)


def test_pickled_weights_are_refused(tmp_path):
    model = CausalLM("tiny").model
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigurationError, match=r"no file named model\.safetensors"):
        CausalLM(str(tmp_path))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    CausalLM("tiny").model.save_pretrained(tmp_path)
    with pytest.raises(ConfigurationError, match="Cannot load the tokenizer"):
        CausalLM(str(tmp_path))
