# llmft fit --config recipes/llama_lora.yaml
out: runs/llama_lora
model:
  model: HuggingFaceTB/SmolLM2-135M  # or any Llama checkpoint, by name or folder
  learning_rate: 5e-4
  lora_rank: 8
data:
  batch_size: 1
  max_length: 256
  max_held_out: 16
trainer:
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null  # count the interval across epochs, so that a small file works too
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning_llmft.FaultDetector
    - class_path: lightning_llmft.DualRecovery
