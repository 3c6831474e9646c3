# Every core, no GPU, and memory left over for the desktop.
use-conda: true
cores: all
retries: 1
resources:
  gpu: 0
  mem_mb: 8000
