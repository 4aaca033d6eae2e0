#!/usr/bin/env bash
# Runs the tests on other releases: scripts/test_versions.sh [oldest] [newest] [5.17], by default all three.
# The first two make an environment of several GB in build/. OLDEST_PYTHON names Python 3.10.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$(dirname "$0")/.."

in_new_environment() {
    local venv="build/venv-$1"
    [ -x "$venv/bin/python" ] || "$2" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --upgrade --editable ".[dev]" "${@:3}" && run_tests "$venv"
}

status=0
for name in ${@:-oldest newest 5.17}; do
    case $name in
    oldest) in_new_environment oldest "${OLDEST_PYTHON:-python3.10}" "torch==2.6.*" "transformers==4.57.*" "numba==0.61.*" || status=1 ;;
    newest) in_new_environment newest "${PYTHON:-python3}" torch transformers numba diffusers timm || status=1 ;;
    *) set_up dev && with_transformers "$name" run_tests .venv || status=1 ;;
    esac
done
exit $status
