# llmft fit --config recipes/gpt2.yaml
out: runs/gpt2
model:
  model: distilbert/distilgpt2
trainer:
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null  # count the interval across epochs, so that a small file works too
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning_llmft.FaultDetector
    - class_path: lightning_llmft.DualRecovery
