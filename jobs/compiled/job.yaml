command: python train.py --steps 600
steps: 40
max_steps: 600  # Its steps are short, so the host adds noise.
