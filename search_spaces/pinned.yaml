# Torch's options for pinned host memory. They leave GPU memory as it is, so one of them is
# exported only where runs on the GPU show that it makes the job faster.
format: 1

native:
  - expandable_segments: [default, true]
    pinned_use_cuda_host_register: true
    pinned_num_register_threads: 8
  - expandable_segments: [default, true]
    pinned_use_background_threads: true
  - expandable_segments: [default, true]
    pinned_reserve_segment_size_mb: 1024
