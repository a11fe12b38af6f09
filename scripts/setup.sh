# Sourced by the other scripts: moves to the project's root, and installs what is missing.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Containers often set this, and every Python process would then compile all that it imports anew.
unset PYTHONDONTWRITEBYTECODE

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

linked_packages=(libevent-dev libjson-c-dev libpcre2-dev libutf8proc-dev libssl-dev libyaml-dev libmsgpack-dev
    libpng-dev zlib1g-dev libdeflate-dev libminizip-dev libwebp-dev libgif-dev libnanopb-dev)
grep -qsi ubuntu /etc/os-release && linked_packages+=(libjpeg-turbo8-dev) || linked_packages+=(libjpeg62-turbo-dev)
header_packages=(libcurl4-openssl-dev libucx-dev libzmq3-dev libedit-dev) # of libraries that are opened on first use

need_build_tools() {
    need_packages build-essential cmake ninja-build "${linked_packages[@]}" "${header_packages[@]}" ca-certificates \
        python3-pip "$@"
}

# Unpacks Debian's arm64 libraries into .tools/arm64, and leaves the system's own lists of packages alone.
need_arm64_tools() {
    need_build_tools g++-aarch64-linux-gnu qemu-user
    local packages=("${linked_packages[@]}" "${header_packages[@]}" libcmocka-dev libcmocka0)
    [[ $(cat .tools/arm64/packages 2>/dev/null) == "${packages[*]}" ]] && return
    rm -rf .tools/arm64
    local work=$PWD/.tools/arm64.work package
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State::lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work")
    mkdir -p "$work/lists/partial"
    "${apt[@]}" update
    (cd "$work" && "${apt[@]}" download "${packages[@]}")
    for package in "$work"/*.deb; do
        dpkg-deb --extract "$package" "$work/root"
    done
    echo "${packages[*]}" >"$work/root/packages"
    mv "$work/root" .tools/arm64
    rm -r "$work"
}

need_test_tools() {
    need_build_tools curl libcmocka-dev pkg-config python3-venv "$@"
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
