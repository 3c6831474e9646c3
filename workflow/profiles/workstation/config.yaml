# Every core, and a network on each NVIDIA GPU.
use-conda: true
cores: all
retries: 1
resources:
  gpu: 16 # at most; the number of GPUs in the machine is the real limit
