command: >-
  torchrun --nproc_per_node 1 train.py --output_dir {trial_dir}
  --bf16 --per_device_train_batch_size 8 --max_steps 200 --report_to none
trace: trace.csv.xz  # Used when there is no GPU.
steps: 20
