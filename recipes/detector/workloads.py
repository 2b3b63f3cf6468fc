"""The recipe behind the detector's campaigns: any family, size and optimizer."""

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_llmft.finetune import CausalLM

_END_OF_TEXT = 256
_WARM_UP = 20


def _shape(family: str, width: int) -> dict[str, object]:
    gated = {"intermediate_size": 3 * width, "num_key_value_heads": 2}
    return {
        "gpt_neox": {"intermediate_size": 4 * width},
        "opt": {"ffn_dim": 4 * width, "word_embed_proj_dim": width},
        "phi": {"intermediate_size": 4 * width},
        "gptj": {"rotary_dim": width // 8},
        "llama": gated,
        "cohere": gated,
        "olmo2": gated,
        "qwen3": gated | {"head_dim": width // 4},
        "gemma2": gated | {"head_dim": width // 4, "query_pre_attn_scalar": width // 4},
        "mixtral": gated | {"intermediate_size": width, "num_local_experts": 4},
    }.get(family, {})


class Workload(CausalLM):
    """``model`` is a pretrained model's name or, with ``layers``, a family of transformers to train on bytes."""

    def __init__(
        self,
        model: str,
        layers: int = 0,
        width: int = 64,
        optimizer: str = "adamw",
        learning_rate: float = 1e-3,
        lora_rank: int = 0,
    ) -> None:
        super().__init__("tiny" if layers else model, learning_rate=learning_rate, lora_rank=lora_rank)
        self._optimizer, self._learning_rate = optimizer, learning_rate
        if layers:
            config = AutoConfig.for_model(
                model,
                num_hidden_layers=layers,
                hidden_size=width,
                num_attention_heads=4,
                max_position_embeddings=512,
                vocab_size=_END_OF_TEXT + 1,
                bos_token_id=_END_OF_TEXT,
                eos_token_id=_END_OF_TEXT,
                **_shape(model, width),
            )
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            self.model.loss_type = "ForCausalLM"

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained, rate = [weight for weight in self.parameters() if weight.requires_grad], self._learning_rate
        optimizer = {
            "adamw": lambda: torch.optim.AdamW(trained, rate),
            "fused_adamw": lambda: torch.optim.AdamW(trained, rate, fused=True),
            "adafactor": lambda: torch.optim.Adafactor(trained, rate),
            "sgd": lambda: torch.optim.SGD(trained, rate, momentum=0.9),
        }[self._optimizer]()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / _WARM_UP))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
