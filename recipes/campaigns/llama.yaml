# llmft campaign run recipes/campaigns/llama.yaml --out runs/study/llama
# Part of docs/study.md: a two-layer Llama, trained from scratch on bytes.
model:
  class_path: lightning_llmft.finetune.CausalLM
  init_args: {model: tiny-llama, learning_rate: 2e-3}
data:
  class_path: lightning_llmft.finetune.TextData
  init_args: {tokenizer: tiny-llama, batch_size: 4, max_length: 32, max_held_out: 64}
trainer:
  gradient_clip_val: 1.0
seed: 1
step_trials: 99000
full_trials: 1000
horizon: 100
paired: damaged
faults:
  sites: [activation, activation_grad, weight_grad, weight, optimizer_state, update, matmul, operator]
  phases: [30, 1000]
  precisions: {32-true: 9, bf16-mixed: 1}
  corruptions: {flip: 12, stuck_at_0: 1, stuck_at_1: 1, zero: 3, random: 3}
  bit_counts: {1: 6, 2: 2, 4: 1}
  regions: {element: 8, row: 1, tile: 1}
  counts: {1: 3, 10: 1}
  kinds: {transient: 4, intermittent: 1, permanent: 1}
  rates: [once, 0.02, 0.3]
