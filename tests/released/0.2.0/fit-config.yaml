# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  callbacks:
  - class_path: lightning_llmft.FaultDetector
    init_args:
      false_alarm_rate: 0.005
      stop_on_alarm: false
      self_updating: []
      verbose: true
  - class_path: lightning_llmft.DualRecovery
    init_args:
      snapshot_every: 50
      max_skips: 10
      track: []
      observers: []
      on_unrecoverable: raise
  fast_dev_run: false
  max_steps: 2
  limit_val_batches: 0
  overfit_batches: 0.0
  val_check_interval: 20
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
model:
  model: tiny
  learning_rate: 5.0e-05
  weight_decay: 0.01
  warmup_steps: 10
  decay_steps: 0
  lora_rank: 0
  activation_checkpointing: false
data:
  source: pydoc_data
  batch_size: 4
  max_length: 16
  held_out: 0.05
  max_held_out: 32
  seed: 0
  num_workers: 0
  split: train
out: runs/gpt2
resume: true
