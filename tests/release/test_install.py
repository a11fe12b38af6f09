"""What `cmake --install` gives, after it has been moved, and what the manual says."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support import ROOT, TINY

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


def test_the_page_of_flags_is_what_the_program_writes(glim):
    """To renew it: build/glim manual markdown > docs/flags.md"""
    assert (ROOT / "docs/flags.md").read_text() == glim.run("manual", "markdown").stdout


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], page.name


def test_the_readmes_commands_work(glim):
    """Those that build and test are run by CI itself."""
    readme = (ROOT / "README.md").read_text()
    (curl,) = re.findall(r"^curl .*", readme, re.M)
    with glim.serve(TINY / "tiny-flash") as server:
        address = str(server.http.base_url).rstrip("/")
        reply = run(*shlex.split(curl.replace("127.0.0.1:8000", address)), "--silent", "--noproxy", "*")
    assert "122" in json.loads(reply)["choices"][0]["message"]["content"]
    commands = re.findall(r"^build/glim (\w+) MODEL", readme, re.M)
    assert commands == ["plan", "serve"]
    assert "concurrency" in glim.run("plan", TINY / "tiny-flash").stdout
