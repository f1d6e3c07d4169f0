command: python train.py --steps 450
trace: trace.csv.xz  # Used when there is no GPU.
steps: 20
max_steps: 450  # The host bounds its steps, so their time is noisy.
