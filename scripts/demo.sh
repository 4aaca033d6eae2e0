#!/usr/bin/env bash
# Sets up a virtual environment and runs the demo.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
set_up cpu
.venv/bin/torch-rope demo "$@"
