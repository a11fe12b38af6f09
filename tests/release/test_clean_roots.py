"""The packages, the images and the README's first command, in roots that have nothing else."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from release.roots import TOOLKIT, build_stage, new_debian
from support import ROOT, Glim, Server
from support.layouts import Router, transfer_flags

pytestmark = pytest.mark.skipif("GLIM_ROOTS" not in os.environ, reason="tests/release/run runs these")

PINS = ROOT / "packaging/pins.txt"
DEMO = "share/glim/tiny-flash"
QUESTION = {"messages": [{"role": "user", "content": "What is 59+63?"}], "temperature": 0}


def assert_answers(server):
    assert "122" in server.post("/v1/chat/completions", **QUESTION)["choices"][0]["message"]["content"]


def serve(root, prefix, *flags):
    return Glim(root.command(f"{prefix}/bin/glim"), "cpu").serve(f"{prefix}/{DEMO}", *flags)


@contextmanager
def started(command, ready):
    server = Server(command, ready)
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def dist():
    return build_stage("cuda-build") / "build-dist/dist"


@pytest.fixture(scope="module")
def image():
    return build_stage("cuda")


def test_the_tarball_serves_from_anywhere(dist):
    root = new_debian("tarball")
    (tarball,) = dist.glob("glim-0*.tar.gz")
    assert tarball.stat().st_size < 60e6
    subprocess.run(["tar", "-xf", tarball, "--strip-components=1", "-C", root / "/opt"], check=True)
    root.user = "65534"
    assert "sm_80 sm_89 sm_90a sm_100 sm_120 sm_121" in root.output("/opt/bin/glim", "--version")
    with serve(root, "/opt") as server:
        assert_answers(server)


def test_the_packages_are_built_from_the_pinned_versions(dist):
    (tarball,) = dist.glob("glim-0*.tar.gz")
    listing = ["tar", "-xOf", tarball, "--wildcards", "*/built-with"]
    built_with = subprocess.run(listing, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    assert "unpinned" not in tarball.name
    assert built_with == [pin for pin in PINS.read_text().splitlines() if not pin.startswith(("#", "llvm"))]


def test_a_pin_holds_an_older_version_and_one_that_is_gone_stops_the_build():
    root = new_debian("pins")
    root.clone("glim")
    root.run("apt-get", "update")
    *_, oldest = re.findall(r"\| +(\S+) \|", root.output("apt-cache", "madison", "libssl-dev"))
    pins = re.sub(r"openssl=.*", f"openssl={oldest}", PINS.read_text())
    (root / "glim/packaging/pins.txt").write_text(re.sub(r"json-c=.*", "json-c=0.1", pins))
    result = subprocess.run(root.command("glim/scripts/pins", "install"), stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert re.findall(r"^(\S+)=", result.stderr, re.M) == ["json-c"]
    assert root.output("dpkg-query", "--show", "--showformat=${Version}", "libssl-dev") == oldest


def test_the_deb_serves(dist):
    root = new_debian("deb")
    shutil.copy(*dist.glob("*.deb"), root / "glim.deb")
    root.run("sh", "-c", "apt-get update && apt-get install -y --no-install-recommends /glim.deb")
    assert not (root / "/usr/bin/gcc").exists()
    root.user = "65534"
    with serve(root, "/usr") as server:
        assert_answers(server)


def test_the_image_has_its_libraries(image):
    assert "cuBLASLt 13.1.0, NCCL 2.28.9, RCCL not found, UCX 1.22.0" in image.output("glim", "--version")
    modules = image.output(
        "sh", "-c", "ldd /opt/glim/lib/ucx/libuct_cuda.so.0 /opt/glim/lib/ucx/libuct_ib_mlx5.so.0"
    )
    assert set(re.findall(r"(\S+) => not found", modules)) == {
        "libcuda.so.1",
        "libnvidia-ml.so.1",
    }  # the driver's


@pytest.mark.parametrize(("stage", "without"), [("cuda", []), ("rocm", ["rccl"])])  # which Debian 12 lacks
def test_the_image_starts_unprivileged_and_passes_its_health_check(stage, without):
    image = build_stage(stage, without)
    assert image.output("id", "--user", "--name") == "glim\n"
    image.run("test", "-w", image.environment["HF_HOME"])
    # It listens on every address, so it gets a network that has only loopback.
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    check = image.command(*image.health_check)
    assert subprocess.run(isolated + check).returncode != 0
    with started(
        isolated + image.command(*image.entrypoint, f"/usr/{DEMO}"), r"listening on http://0\.0\.0\.0:(8000)"
    ) as server:
        subprocess.run(["nsenter", "--net", f"--target={server.process.pid}", *check], check=True)


def test_the_image_serves_on_two_ranks(image):
    with serve(image, "/usr", "-tp", 2) as server:
        assert_answers(server)


def test_the_image_hands_a_prompt_over(image):
    with (
        serve(image, "/usr", *transfer_flags("kv_producer")) as prefill,
        serve(image, "/usr", "-tp", 2, *transfer_flags("kv_consumer")) as decode,
        Router(prefill.url, decode.url) as router,
    ):
        assert_answers(router)
        assert decode.metric("handovers_fetched_total") == 1


def test_a_clone_serves_by_the_readmes_command():
    root = new_debian("clone")
    root.clone("glim")
    (command,) = re.findall(r"^(\S+) +# builds glim and serves", (ROOT / "README.md").read_text(), re.M)
    root.workdir = "/glim"
    root.run(command, "--help")  # the build, which may outlast a server's time to start
    with started(root.command(command, "--port", 0), r"listening on http://127\.0\.0\.1:(\d+)") as server:
        assert_answers(server)


def test_a_build_in_another_folder_is_identical(dist):
    root, again = build_stage("cuda-build"), "/var/tmp/somewhere-else"
    build = f"rm -rf {again} && git clone --quiet /src {again} && make -C {again} dist"
    root.run("sh", "-c", build, mounts={"/usr/local/cuda": build_stage("toolkit") / TOOLKIT})
    first, second = (
        {x.name: x.read_bytes() for x in folder.iterdir()}
        for folder in (dist, root / f"{again}/build-dist/dist")
    )
    assert len(first) == 3 and [name for name in first if first[name] != second[name]] == []
