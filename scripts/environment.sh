# Sourced by the other scripts: `set_up EXTRA` makes .venv and installs the package there with that extra.

set_up() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    local stamp=".venv/installed-$1"
    if [ ! "$stamp" -nt pyproject.toml ] || [ ! "$stamp" -nt constraints.txt ]; then
        echo "Installing torch-rope[$1] into .venv; the first time takes a few minutes." >&2
        .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$1]"
        touch "$stamp"
    fi
}

# `run_tests VENV ARGUMENTS`. The workers share cores, so their OpenMP threads must not spin while they wait.
run_tests() {
    OMP_WAIT_POLICY=PASSIVE "$1/bin/python" -m pytest --numprocesses 2 --dist worksteal --durations 5 "${@:2}"
}

# `with_transformers VERSION COMMAND` runs the command with that release ahead of the one in .venv.
with_transformers() {
    local folder="$PWD/.venv/transformers-$1"
    if [ ! -e "$folder/installed" ]; then
        .venv/bin/python -m pip install --quiet --upgrade --target "$folder" "transformers==$1.*"
        rm -rf "$folder"/numpy*  # Numba goes with the one in .venv
        touch "$folder/installed"
    fi
    # The newer huggingface_hub in .venv names a pytest plugin that the older one lacks.
    PYTEST_ADDOPTS="-p no:huggingface_hub" PYTHONPATH="$folder" "${@:2}"
}
