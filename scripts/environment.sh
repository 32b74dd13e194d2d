# Sourced by the scripts beside it, from the root of the checkout: makes and enters the virtual environment.
# PYTHON names the interpreter to make it with, and VENV its folder.
VENV="${VENV:-.venv}"

# Installs Debian packages, or says which to install.
system_packages() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    if ! command -v apt-get >/dev/null || ! command -v "${sudo:-true}" >/dev/null; then
        echo "Please install these with your package manager, and run this again: $*" >&2
        exit 1
    fi
    echo "Installing $*"
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Installs the checkout with the given extras, unless that was done for this pyproject.toml.
python_packages() {
    local stamp="$VENV/installed-$1"
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing triton-knobs[$1], Triton and torch into $VENV"
        # A torch built for CUDA names its own Triton, so torch goes first.
        python -m pip install -q --disable-pip-version-check "torch==2.13.0" numpy
        python -m pip install -q --disable-pip-version-check -e ".[$1]"
        cp pyproject.toml "$stamp"
    fi
}

command -v gcc >/dev/null || command -v clang >/dev/null || system_packages gcc libc6-dev
[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
export VIRTUAL_ENV="$PWD/$VENV" PATH="$PWD/$VENV/bin:$PATH"
