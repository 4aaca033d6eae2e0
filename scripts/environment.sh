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
