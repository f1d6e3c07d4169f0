command: python train.py --steps 300
steps: 40
max_steps: 300  # Its steps are short, so the host adds noise.
