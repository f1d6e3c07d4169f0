command: python train.py --steps 120
trace: trace.csv.xz  # Used when there is no GPU.
steps: 40
max_steps: 75
