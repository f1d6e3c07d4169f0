name: trainer-faster
command: >-
  torchrun --nproc_per_node 1 train.py --output_dir {trial_dir} --bf16 --max_steps 200
  --report_to none --save_strategy no --per_device_train_batch_size {batch}
  --gradient_accumulation_steps {accumulate} {checkpointing}
parameters:
  batch: [2, 1, 4, 8, 16]  # The first value is what the job uses today.
  accumulate: 16 / batch
  checkpointing: ["--gradient_checkpointing", ""]
samples_per_step: batch * accumulate
output_dir: output
memory_limit: 40GiB
steps: 13
budget: {trials: 8}
