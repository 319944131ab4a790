#!/bin/sh
# Create a virtual environment with the Python version in .python-version.
# Usage, from the repository root: create_venv.sh VENV_DIRECTORY [INTERPRETER]
set -eu

venv_directory=$1
requested_interpreter=${2:-}
required_version=$(cat .python-version)

# Runs the interpreter, because a pyenv shim is on PATH even if its version is not selected.
has_required_version() {
    actual_version=$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) &&
        [ "$actual_version" = "$required_version" ]
}

find_interpreter() {
    for candidate in "python$required_version" python3 python \
        "$(uv python find --system "$required_version" 2>/dev/null)"; do
        if has_required_version "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

if [ -n "$requested_interpreter" ] && ! has_required_version "$requested_interpreter"; then
    echo "PYTHON=$requested_interpreter is not a Python $required_version interpreter." >&2
    exit 1
fi

if has_required_version "$venv_directory/bin/python" && [ -x "$venv_directory/bin/pip" ]; then
    exit 0
fi

if ! interpreter=${requested_interpreter:-$(find_interpreter)}; then
    cat >&2 <<MESSAGE
vibus requires Python $required_version, and python$required_version was not found on PATH.
Install it in one of these ways, then run make again:
    uv python install $required_version
    pyenv install $required_version
    https://www.python.org/downloads/
If it is installed elsewhere, pass its path: make install PYTHON=/path/to/python$required_version
MESSAGE
    exit 1
fi

# --clear removes an environment of another Python version, whose packages cannot be imported.
"$interpreter" -m venv --clear "$venv_directory"
