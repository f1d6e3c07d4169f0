# Every backend but `managed`. A scalar fixes a knob, a list searches it, {min, max} doubles from
# one end to the other, and `default` leaves a knob unset.
format: 1

vmm:
  - page_size: [2MiB, 4MiB, 8MiB, 12MiB, 16MiB, 24MiB, 32MiB, 64MiB, 128MiB, 256MiB]
    min_page_size: [2MiB, default]
    stitch_threshold: [0B, 64MiB, 256MiB]
    headroom: [0, 0.5%, 2%]
    round_cutoff: [512B, 512KiB]
  # Separate segments, coarser rounding, and no sharing between streams.
  - page_size: [8MiB, 16MiB, 64MiB]
    expandable: [true, false]
    share_streams: [true, false]
    stitch_threshold: [0B, off]
    round_cutoff: [512B, 2MiB]
    min_block: [512B, 4KiB]

pool:
  round_cutoff: [512B, 2MiB, 16MiB, 128MiB]
  min_block: [512B, 4KiB]

async:

native:
  - expandable_segments: true
    large_segment_size_mb: [12, default, 40]
    roundup_power2_divisions: [default, 4, 16]
  - max_split_size_mb: [default, 128, 512]
    roundup_power2_divisions: [default, 4, 16]

cudaMallocAsync:
