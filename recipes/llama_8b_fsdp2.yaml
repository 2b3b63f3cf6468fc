# sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --mem 0 recipes/cluster/fit.sbatch \
#   runs/llama_8b --config recipes/llama_8b_fsdp2.yaml --data.source your_data.jsonl
#
# NOT RUN AT THIS SIZE. The tests run this file with a two-layer Llama on two CPU ranks.
# Every rank loads the whole model before it is sharded: 32 GB of host memory each. Snapshots then take 193 GB
# over all ranks, which is 6 GB each on 32.
out: runs/llama_8b
model:
  model: meta-llama/Llama-3.1-8B
  learning_rate: 1e-5
  warmup_steps: 100
  decay_steps: 1900
  activation_checkpointing: true
data:
  batch_size: 2
  max_length: 4096
  max_held_out: 256
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy  # FSDP2 over every rank that was launched
  precision: bf16-mixed
  max_steps: 2000
  val_check_interval: 200
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning_llmft.FaultDetector
    - class_path: lightning_llmft.DualRecovery
      init_args:
        max_strikes: 3
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: step, mode: max, save_top_k: 2}  # two, in case the newest is damaged
