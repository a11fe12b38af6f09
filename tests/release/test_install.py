"""What `cmake --install` gives, after it has been moved."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.heavy  # a sanitized build installs nothing


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(glim, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", Path(glim.command[-1]).parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def assert_completes(program, prefix):
    assert run(program, prefix / "share/glim/tiny-flash", "2+2=") == "4\n"


def test_the_example_builds_through_pkg_config(prefix, tmp_path):
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "glim", env=environment))
    source = prefix / "share/doc/glim/examples/complete.c"
    run("cc", "-Wall", "-Wextra", "-Werror", source, *flags, "-o", tmp_path / "complete")
    assert_completes(tmp_path / "complete", prefix)


def test_the_example_builds_through_cmake(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(complete C)
        find_package(glim 0.1 REQUIRED)
        add_executable(complete {ROOT}/examples/complete.c)
        target_link_libraries(complete glim::glim)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert_completes(tmp_path / "complete", prefix)


def test_the_library_exports_its_header_and_nothing_else(prefix):
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", prefix / "lib/libglim.so").split()
    declared = re.findall(r"^(?!typedef)\w.*\b(glim_\w+)\(", (prefix / "include/glim.h").read_text(), re.M)
    assert sorted(exported) == sorted(declared)


def test_bash_completes_commands_and_options(prefix):
    script = r"""
        source "$1"; shift
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p glim | grep -oP -- '-F \K\S+') glim "${@: -1}" "${@: -2:1}"
        echo "${COMPREPLY[@]}"
    """
    start = ["bash", "-c", script, "bash", prefix / "share/bash-completion/completions/glim", "glim"]
    assert run(*start, "pl") == "plan\n"
    assert run(*start, "serve", "--max-model") == "--max-model-len\n"
