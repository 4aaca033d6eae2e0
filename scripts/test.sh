#!/usr/bin/env bash
# Sets up a virtual environment, then runs ruff, mypy and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
set_up dev
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
# The workers share cores, so their OpenMP threads must not spin while they wait.
OMP_WAIT_POLICY=PASSIVE .venv/bin/python -m pytest --numprocesses 2 --dist worksteal --durations 5 "$@"
