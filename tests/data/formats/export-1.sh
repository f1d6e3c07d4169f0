export PYTORCH_CUDA_ALLOC_CONF='roundup_power2_divisions:[256:1,>:4]'
export PYTORCH_ALLOC_CONF='roundup_power2_divisions:[256:1,>:4]'
export AUTOTUNE_ALLOC_CONF=backend:vmm
