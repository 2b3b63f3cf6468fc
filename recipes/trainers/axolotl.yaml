base_model: tiny
datasets:
  - {path: chats/train.jsonl, type: chat_template}
chat_template: tokenizer_default
dataset_num_proc: 1
dataloader_num_workers: 0
dataloader_prefetch_factor: null
output_dir: out
sequence_len: 128
max_steps: 20
micro_batch_size: 2
gradient_accumulation_steps: 2
gradient_checkpointing: true
optimizer: adamw_torch
learning_rate: 1.0e-3
logging_steps: 1
save_steps: 20
bf16: false
fp16: false
seed: 0
