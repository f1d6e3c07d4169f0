command: python train.py
steps: 40
max_steps: 90
