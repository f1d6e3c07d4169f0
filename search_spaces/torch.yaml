# Only what torch has built in, so the result needs nothing installed where the job runs.
# Garbage collection is left out: it does nothing unless the job also sets a memory fraction.
format: 1

native:
  - expandable_segments: true
    large_segment_size_mb: [12, 14, 16, default, 32, 40, 64, 128]
    roundup_power2_divisions: [default, 2, 4, 8, 16, 32, 64]
  - large_segment_size_mb: [12, default, 40]
    max_split_size_mb: [default, 64, 128, 256, 512, 1024, 2048]
    max_non_split_rounding_mb: [default, 128, 1024]
    roundup_power2_divisions: [default, 2, 4, 8, 16]

cudaMallocAsync:
