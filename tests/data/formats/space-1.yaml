format: 1
vmm:
  page_size: {min: 8MiB, max: 32MiB}
  stitch_threshold: [64MiB, off]
native:
  - expandable_segments: true
  - max_split_size_mb: [default, 512]
cudaMallocAsync:
