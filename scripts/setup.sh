# Sourced by the other scripts: moves to the project's root, and installs what is missing.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

heading() {
    printf '\n== %s\n' "$1"
}

# usage: stage NAME COMMAND...
stage() {
    local TIMEFORMAT="-- $1: %0R s (CPU: %0U s user, %0S s system)"
    heading "$1"
    time "${@:2}"
}

need_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian or Ubuntu, so nothing is installed. glim needs the equivalents of: $*" >&2
        return
    fi
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    heading "Installing ${missing[*]}"
    if ((EUID != 0)); then
        command -v sudo >/dev/null || { echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2; exit 1; }
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

need_build_tools() {
    need_packages build-essential cmake ninja-build libevent-dev libjson-c-dev libpcre2-dev libutf8proc-dev \
        libcurl4-openssl-dev libssl-dev libyaml-dev ca-certificates python3-pip "$@"
}

need_test_tools() {
    need_build_tools libcmocka-dev python3-venv "$@"
}

# usage: need_conda_tools PACKAGE=VERSION...
# Puts programs and libraries that Debian lacks in .tools. They run on the system's own libraries.
need_conda_tools() {
    local package missing=() verb=create
    for package; do
        compgen -G ".tools/conda-meta/${package/=/-}-*.json" >/dev/null || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    command -v micromamba >/dev/null || { echo "micromamba is needed, to install ${missing[*]}" >&2; exit 1; }
    [[ -d .tools/conda-meta ]] && verb=install
    micromamba "$verb" --quiet --yes --no-deps --prefix "$PWD/.tools" --channel conda-forge "${missing[@]}"
}

need_python_tools() {
    if ! cmp -s tests/requirements.txt .venv/requirements.txt; then
        echo "Installing the Python tools into .venv"
        python3 -m venv .venv
        .venv/bin/pip install --quiet --disable-pip-version-check --no-compile -r tests/requirements.txt
        cp tests/requirements.txt .venv/
    fi
}
