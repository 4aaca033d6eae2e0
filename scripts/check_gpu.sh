#!/usr/bin/env bash
# On a machine with a GPU: the CUDA tests, then the benchmark. It uses the Python that is active, and
# installs nothing: it needs pytest, hypothesis, einops and transformers.
# Liger and flash-attention join the benchmark if they are installed.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
python3 -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
python3 -m pytest -q tests/test_cuda.py tests/test_rotary.py -k "not numba"
python3 scripts/benchmark.py forward backward norm --device cuda --tokens 1 4096 32768
