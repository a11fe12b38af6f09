"""The plugin's uses of vLLM, against the source of the version that it pins. Nothing of vLLM is installed or run."""

import ast
import runpy

import pytest

from support import ROOT, vllm_source

pytestmark = pytest.mark.extended

PACKAGE = ROOT / "plugin/glim_vllm"


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    assert runpy.run_path(PACKAGE / "__init__.py")["VLLM_VERSION"] == vllm_source.VERSION
    return vllm_source.find_source(tmp_path_factory.mktemp("vllm"))


def module_file(vllm, name):
    path = "/".join(name.split(".")[1:])
    files = [vllm / f"{path}.py", vllm / f"{path}/__init__.py"]
    return next((file for file in files if file.exists()), None)


def definitions(vllm, name):
    """A module's top-level names, with those of its relative star imports and those that it loads lazily."""
    found = {}
    for node in vllm_source.parse(module_file(vllm, name)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            found |= {ast.unparse(x.target): x for x in node.body if isinstance(x, ast.AnnAssign)}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                found |= (
                    definitions(vllm, f"{name}.{node.module}")
                    if alias.name == "*"
                    else {alias.asname or alias.name: node}
                )
    return found


def imports_from_vllm(file):
    nodes = (node for node in ast.walk(vllm_source.parse(file)) if isinstance(node, ast.ImportFrom))
    return {
        a.asname or a.name: (n.module, a.name) for n in nodes if n.module.startswith("vllm.") for a in n.names
    }


def test_every_imported_name_exists(vllm):
    files = [*PACKAGE.glob("*.py"), *ROOT.glob("tests/plugin/*.py")]
    wanted = {pair for file in files for pair in imports_from_vllm(file).values()}
    assert len(wanted) > 30
    assert [
        (m, name)
        for m, name in wanted
        if not module_file(vllm, f"{m}.{name}") and name not in definitions(vllm, m)
    ] == []


def methods(vllm, module, name):
    """Those of a class of vLLM's and of its bases."""
    node = definitions(vllm, module).get(name)
    if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm."):
        return methods(vllm, node.module, name)
    if not isinstance(node, ast.ClassDef):
        return {}
    found = {}
    for base in reversed(node.bases):
        found |= methods(vllm, module, ast.unparse(base).partition("[")[0])
    return found | {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}


def test_every_method_overrides_one_with_as_many_parameters(vllm):
    """A method that vLLM has renamed would silently never be called."""
    compared, mismatched = 0, []
    for file in PACKAGE.glob("*.py"):
        imported = imports_from_vllm(file)
        for own in (node for node in vllm_source.parse(file).body if isinstance(node, ast.ClassDef)):
            inherited = {}
            for base in (name for name in map(ast.unparse, reversed(own.bases)) if name in imported):
                inherited |= methods(vllm, *imported[base])
            for method in (
                x for x in own.body if inherited and isinstance(x, ast.FunctionDef) and x.name != "__init__"
            ):
                compared += 1
                if method.name not in inherited or len(method.args.args) != len(
                    inherited[method.name].args.args
                ):
                    mismatched.append(f"{own.name}.{method.name}")
    # vLLM's layers call this one, though only its own sparse back ends declare it.
    assert ".impl.record_logical_topk_ready()" in (vllm / "model_executor/layers/mla.py").read_text()
    assert (compared > 15, mismatched) == (True, ["GlimAttention.record_logical_topk_ready"])


def test_the_replaced_indexer_gets_its_arguments_where_it_looks_for_them(vllm):
    layer = vllm_source.parse(module_file(vllm, "vllm.models.deepseek_v32.attention"))
    (call,) = (
        x for x in ast.walk(layer) if isinstance(x, ast.Call) and ast.unparse(x.func) == "sparse_attn_indexer"
    )
    plugin = ast.walk(vllm_source.parse(PACKAGE / "indexer.py"))
    (unpacking,) = (
        x.targets[0]
        for x in plugin
        if isinstance(x, ast.Assign) and ast.unparse(x.value) == "args" and len(x.targets[0].elts) > 4
    )
    pairs = zip(unpacking.elts, call.args, strict=True)
    assert {name.id: ast.unparse(value) for name, value in pairs if name.id != "_"} == {
        "name": "self.indexer.k_cache.prefix",
        "queries": "index_q_fp8",
        "weights": "index_weights_out",
        "top_k": "self.indexer.topk_tokens",
        "out": "self.topk_indices_buffer",
    }
