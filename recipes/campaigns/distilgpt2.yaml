# llmft campaign run recipes/campaigns/distilgpt2.yaml
# A real fine-tune. A few dozen trials could not find rare outcomes among all bits, so these faults are the worst kinds.
model:
  class_path: lightning_llmft.finetune.CausalLM
  init_args: {model: distilbert/distilgpt2, learning_rate: 1e-4, warmup_steps: 5}
data:
  class_path: lightning_llmft.finetune.TextData
  init_args: {batch_size: 1, max_length: 64, max_held_out: 8}
trainer:
  gradient_clip_val: 1.0
full_trials: 30
horizon: 15
clean_runs: 4
paired: true
faults:
  phases: [20]
  bits: {top_exponent: 1, exponent: 1}
  counts: [1, 10]
