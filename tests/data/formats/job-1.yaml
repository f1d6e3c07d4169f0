format: 1
command: [python, train.py, --output_dir, "{trial_dir}"]
steps: 20
space: space-1.yaml
max_slowdown: 2%
min_gain: 0.5%
memory_limit: 40GiB
gpus: 1
seed: 0
env: {OMP_NUM_THREADS: 4}
budget: {replays: 100, trials: 10, time: 1h30m}
