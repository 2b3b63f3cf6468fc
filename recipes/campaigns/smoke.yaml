# llmft campaign run recipes/campaigns/smoke.yaml --out runs/smoke
# A first look, on a random two-layer GPT-2. It downloads nothing.
model:
  class_path: lightning_llmft.finetune.CausalLM
  init_args: {model: tiny, learning_rate: 3e-3}
data:
  class_path: lightning_llmft.finetune.TextData
  init_args: {tokenizer: tiny, batch_size: 4, max_length: 32, max_held_out: 16}
step_trials: 100
full_trials: 8
horizon: 20
paired: true
clean_runs: 3
faults:
  phases: [20]
  bits: [top_exponent, any]
  counts: [1, 100]
