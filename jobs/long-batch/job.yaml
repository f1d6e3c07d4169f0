command: python train.py
steps: 30
memory_limit: 40GiB  # The long batch needs 44.4 GiB.
spill: 8GiB
