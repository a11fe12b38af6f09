"""Runs commands, and the Dockerfile's steps, in new Debian roots. It needs root's rights, and no container engine.

A new Debian 12 stands in for every base image, with this machine's micromamba or CUDA toolkit where the base
would have one.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from support import ROOT

ROOTS = Path(os.environ.get("GLIM_ROOTS", ROOT / "build-root"))
TOOLKIT = "/usr/local/cuda-13.0"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


@dataclass
class Root:
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    workdir: str = "/"
    user: str = "0"
    entrypoint: list[str] = field(default_factory=list)
    health_check: list[str] = field(default_factory=list)

    def __truediv__(self, path):
        return self.folder / os.path.join(self.workdir, path).lstrip("/")

    def command(self, *words, mounts=None):
        """Mounts are made in a namespace of the command's own, so none outlives it."""
        binds = {"/dev": "/dev", "/proc": "/proc", "/sys": "/sys"} | (mounts or {})
        script = [
            shlex.join(["mount", "--mkdir", "--rbind", str(x), str(self / at)]) for at, x in binds.items()
        ]
        variables = {
            "PATH": PATH,
            "HOME": "/root",
            "PIP_CERT": BUNDLE,
            "SSL_CERT_FILE": BUNDLE,
        } | self.environment
        enter = [
            "chroot",
            f"--userspec={self.user}:{self.user}",
            str(self.folder),
            "env",
            "-i",
            "-C",
            self.workdir,
        ]
        enter += [f"{name}={value}" for name, value in variables.items()]
        script = " && ".join([*script, 'exec "$@"'])
        return ["unshare", "--mount", "sh", "-c", script, "sh", *enter, *map(str, words)]

    def run(self, *words, mounts=None):
        run(*self.command(*words, mounts=mounts))

    def clone(self, path):
        """Of the checkout's last commit."""
        run("git", "clone", "--quiet", f"file://{ROOT}", self / path)

    def output(self, *words):
        return run(*self.command(*words), stdout=subprocess.PIPE, text=True).stdout


def is_made(name):
    return (ROOTS / f"{name}.made").exists()


def note_made(name):
    (ROOTS / f"{name}.made").touch()


def debian_sources():
    """This machine's, with the security suite, which Debian's own image also has: Clang 22 is there."""
    query = ["apt-get", "indextargets", "--format", "deb $(REPO_URI) $(RELEASE) main", "Origin: Debian"]
    return "".join(sorted(set(run(*query, stdout=subprocess.PIPE, text=True).stdout.splitlines(True))))


def new_debian(name):
    """The base system alone: no checkout and no compiler."""
    base, folder = ROOTS / "debian", ROOTS / name
    if not is_made("debian"):
        shutil.rmtree(base, ignore_errors=True)
        mirror = re.search(r"(\S+) bookworm main", debian_sources())[1]
        ROOTS.mkdir(exist_ok=True)
        run("debootstrap", "--variant=minbase", "bookworm", base, mirror, stdout=subprocess.DEVNULL)
        # It must reach packages as this machine does.
        run("cp", "-rL", "--parents", "/etc/hosts", "/usr/local/share/ca-certificates", base)
        (base / "etc/apt/sources.list").write_text(debian_sources())
        note_made("debian")
    shutil.rmtree(folder, ignore_errors=True)
    run("cp", "--archive", base, folder)
    return Root(folder)


def read_stages():
    """{name: (base, [(instruction, its text)])}"""
    stages = {}
    for instruction, text in re.findall(
        r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.M
    ):
        if instruction == "FROM":
            base, name = text.split(" AS ")
            stages[name] = (base, steps := [])
        elif instruction != "ARG":
            steps.append((instruction, text))
    return stages


def copy_into(root, text):
    *sources, target = text.split()
    origin = (
        build_stage(sources.pop(0).removeprefix("--from=")).folder if text.startswith("--from=") else ROOT
    )
    if sources == ["."]:
        root.clone(target)
        return
    (root / target if target.endswith("/") else (root / target).parent).mkdir(parents=True, exist_ok=True)
    run("cp", "--archive", *(origin / source.lstrip("/") for source in sources), root / target)


def run_in(root, text):
    mounts = {}
    if mount := re.match(r"--mount=from=(\S+),source=(\S+),target=(\S+) ", text):
        mounts, text = {mount[3]: build_stage(mount[1]) / mount[2]}, text[mount.end() :]
    root.run("sh", "-c", text, mounts=mounts)


def build_stage(name, without=()):
    """Builds a stage from the last commit, unless it is there already, leaving some words out of its steps."""
    (base, steps), is_new = read_stages()[name], not is_made(name)
    root = new_debian(name) if is_new else Root(ROOTS / name)
    if "micromamba" in base:
        shutil.copy(shutil.which("micromamba"), root / "/bin")
    if "-devel-" in base and is_new:
        (root / TOOLKIT).symlink_to(Path(shutil.which("nvcc")).resolve().parents[1])
    for instruction, text in steps:
        text = " ".join(word for word in text.split() if word not in without)
        match instruction:
            case "COPY" | "RUN":
                if is_new:
                    (copy_into if instruction == "COPY" else run_in)(root, text)
            case "WORKDIR":
                root.workdir = text
                (root / ".").mkdir(exist_ok=True)
            case "ENV":
                root.environment |= dict(pair.split("=") for pair in text.split())
            case "USER":
                root.user = text
            case "HEALTHCHECK":
                root.health_check = json.loads(text.partition(" CMD ")[2])
            case "ENTRYPOINT":
                root.entrypoint = json.loads(text)
            case _:
                assert instruction == "EXPOSE", f"{instruction} cannot be replayed"
    note_made(name)
    return root
