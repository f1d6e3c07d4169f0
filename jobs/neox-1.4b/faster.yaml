name: neox-1.4b-faster
command: python train_fixed.py --batch {batch} --accumulate {accumulate} {checkpointing}
parameters:
  batch: [4, 1, 2, 8, 16, 32]  # The first value is what the job uses today.
  accumulate: 32 / batch
  checkpointing: ["--checkpointing", ""]
samples_per_step: batch * accumulate
memory_limit: 24GiB
steps: 10
budget: {trials: 10}
