#!/usr/bin/env bash
# Runs a few small cases of every kernel under compute-sanitizer. Arguments name its tools.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # so that each tensor has bounds of its own
for tool in ${@:-memcheck racecheck}; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=hycore \
    python -m pytest --quiet tests/ops -m "gpu and sanitize"
done
