command: python train.py
trace: trace.csv.xz  # Used when there is no GPU.
steps: 12
