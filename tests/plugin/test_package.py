"""What can be checked of the plugin without PyTorch or vLLM."""

import ctypes
import runpy
import subprocess

from support import ROOT

PACKAGE = ROOT / "plugin/glim_vllm"
C_NAMES = {
    "BatchView": "batch_view",
    "PagedView": "paged_view",
    "SelectArgs": "select_args",
    "AttendArgs": "attend_args",
}


def test_its_structs_are_those_of_the_header():
    structs, claims = runpy.run_path(PACKAGE / "structs.py"), []
    for python_name, name in C_NAMES.items():
        struct = structs[python_name]
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"sizeof(({name}){{0}}.{field}) == {ctypes.sizeof(kind)}")
    source = '#include "ops/ops.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    subprocess.run(["cc", "-fsyntax-only", f"-I{ROOT}/src", "-xc", "-"], input=source, text=True, check=True)


def test_another_vllm_is_refused(monkeypatch, caplog):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.34.0")
    plugin = runpy.run_path(PACKAGE / "__init__.py")
    assert plugin["register"]() is None
    assert f"written for vLLM {plugin['VLLM_VERSION']}, not 0.34.0" in caplog.text
    assert f'"vllm=={plugin["VLLM_VERSION"]}"' in (ROOT / "plugin/pyproject.toml").read_text()
