"""A Lightning script with manual optimization and two optimizers. It knows nothing of lightning_llmft."""

import json
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from transformers import AutoModelForCausalLM


class TwoOptimizers(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("tiny").train()
        self.automatic_optimization = False
        self.history: list[dict[str, float]] = []

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def on_train_batch_end(self, outputs: dict[str, torch.Tensor], *_: object) -> None:
        self.history.append({"loss": outputs["loss"].item()})

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        matrices, others = ([one for one in self.parameters() if one.dim() == dim] for dim in (2, 1))
        return [torch.optim.AdamW(matrices, lr=1e-3), torch.optim.SGD(others, lr=1e-2, momentum=0.9)]


if __name__ == "__main__":
    lightning.seed_everything(0)
    module, batches = TwoOptimizers(), torch.utils.data.DataLoader(torch.randint(64, (80, 32)), batch_size=4)
    logger = CSVLogger("out", name="", version="")
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=logger, enable_checkpointing=False)
    trainer.fit(module, batches)
    module.model.save_pretrained("out/checkpoint-20")
    Path("out/checkpoint-20/trainer_state.json").write_text(json.dumps({"log_history": module.history}))
