"""The flags of `vllm serve`, read from the source in vLLM's wheel. Nothing of vLLM is installed or run."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

VERSION = "0.36.0"
# Each file that declares flags, and the functions that do so.
PARSERS = {"engine/arg_utils.py": "add_cli_args", "entrypoints/common/cli_args.py": "make_arg_parser"}
FRONTEND_CLASSES = ["BaseFrontendArgs", "FrontendArgs"]


@dataclass
class Flag:
    name: str
    short: str | None
    form: str  # switch, optional, list, object or value
    annotation: str
    default: str  # as Python source
    description: str


def find_source(scratch):
    """The `vllm` folder of the checkout that GLIM_VLLM_SOURCE names, or else of a wheel that is downloaded."""
    if folder := os.environ.get("GLIM_VLLM_SOURCE"):
        return Path(folder) / "vllm"
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*download, "-d", scratch, f"vllm=={VERSION}"], check=True)
    return zipfile.Path(next(scratch.glob("*.whl")), "vllm/")


def parse(file):
    return ast.parse(file.read_text(encoding="utf-8"))


def read_classes(source):
    files = [file for file in (source / "config").iterdir() if file.name.endswith(".py")]
    nodes = [node for file in [*files, *(source / name for name in PARSERS)] for node in parse(file).body]
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}


def read_fields(dataclass_node):
    """For each field: its annotation, its default and the string that follows it."""
    body = dataclass_node.body
    return {
        node.target.id: (
            ast.unparse(node.annotation),
            ast.unparse(node.value) if node.value else "",
            after.value.value if isinstance(after, ast.Expr) else "",
        )
        for node, after in zip(body, [*body[1:], None], strict=True)
        if isinstance(node, ast.AnnAssign)
    }


def form_of(annotation, default):
    """How argparse takes a field of this type, by the rules of vLLM's get_kwargs()."""
    types = annotation.removeprefix("SkipValidation[").split(" | ")
    if set(types) == {"bool", "str", "None"}:
        return "optional"
    if any(name.endswith(("Config", "Options", "Overrides")) for name in types):
        return "object"
    if any(name.rstrip("]") == "bool" for name in types):
        return "switch"
    if any(name.startswith(("list[", "set[", "tuple[")) for name in types):
        return "list"
    return "object" if any(name.startswith("dict") for name in types) or "dict" in default else "value"


def read_call(call, fields_of):
    """The flag that one call of add_argument() declares, or None for a positional argument."""
    names = [argument.value for argument in call.args]
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    annotation, default, description = "", keywords.get("default", "None"), keywords.get("help", "")
    for node in ast.walk(call):
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) in fields_of:
            annotation, default, description = fields_of[ast.unparse(node.value)][node.slice.value]
    form = "switch" if "action" in keywords else form_of(annotation, default)
    short = next((name[1:] for name in names if name[0] == "-" and name[1] != "-"), None)
    return [
        Flag(name[2:], short, form, annotation, default, description) for name in names if name[:2] == "--"
    ]


def read_flags(source):
    classes, flags = read_classes(source), []
    for file, function_name in PARSERS.items():
        for function in ast.walk(parse(source / file)):
            if not (isinstance(function, ast.FunctionDef) and function.name == function_name):
                continue
            fields_of = {
                variable: read_fields(classes[class_name])
                for variable, class_name in re.findall(
                    r"(\w+) = get_kwargs\((\w+)\)$", ast.unparse(function), re.M
                )
            }
            for node in ast.walk(function):
                if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
                    flags += read_call(node, fields_of)
    for class_name in FRONTEND_CLASSES:
        for field, (annotation, default, description) in read_fields(classes[class_name]).items():
            form = form_of(annotation, default)
            flags.append(Flag(field.replace("_", "-"), None, form, annotation, default, description))
    return {flag.name: flag for flag in flags}
