"""The tiny models as F32 arrays, to be quantised, and two ways to learn what such arrays should give."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from .cases import tolerances
from .checkpoints import Stored, read_checkpoint, write_checkpoint
from .expected import text_cases
from .model_configs import Config, text_config
from .paths import TINY
from .process import Glim, Server

Floats = NDArray[np.float32]
SMALL = ["--max-model-len", 512, "--max-num-seqs", 2]
ANSWERED = ("chat-france", "chat-sum", "tool-typed", "needle-8")

_CODES = np.arange(256)
_EXPONENTS, _MANTISSAS = _CODES >> 3 & 15, _CODES & 7
E4M3 = (
    np.where(_CODES < 128, 1, -1)
    * np.where(_EXPONENTS > 0, np.ldexp(8.0 + _MANTISSAS, _EXPONENTS - 10), _MANTISSAS / 512)
).astype(np.float32)


def as_floats(t: Stored) -> Floats:
    assert t.data is not None
    values: Any
    if t.dtype == "F8_E4M3":
        values = E4M3[np.frombuffer(t.data, np.uint8)]
    elif t.dtype == "BF16":
        values = (np.frombuffer(t.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(t.data, np.float32)
    return np.array(values.reshape(t.shape))


def as_stored(values: NDArray[Any]) -> Stored:
    dtype = {"float32": "F32", "float16": "F16", "uint8": "U8", "int32": "I32"}[values.dtype.name]
    return Stored(dtype, values.shape, values.tobytes())


def read_floats(model: str) -> tuple[Config, dict[str, Floats]]:
    """The config, which no longer declares a quantisation, and every tensor but the vision encoder's."""
    config = json.loads((TINY / model / "config.json").read_text())
    del config["quantization_config"]
    arrays = {n: as_floats(t) for n, t in read_checkpoint(TINY / model).items() if ".visual." not in n}
    for name in [name for name in arrays if name + "_scale_inv" in arrays]:
        scales = arrays.pop(name + "_scale_inv").repeat(128, 0).repeat(128, 1)
        arrays[name] *= scales[: arrays[name].shape[0], : arrays[name].shape[1]]
    return config, arrays


def write_model(folder: Path, model: str, config: Config, tensors: Mapping[str, Stored]) -> Path:
    """Writes a checkpoint, with the tokenizer and chat template of a tiny model."""
    shutil.copytree(TINY / model, folder, ignore=shutil.ignore_patterns("model*", "config.json"))
    return write_checkpoint(folder, config, tensors)


def served_logprobs(server: Server, ids: Sequence[int]) -> list[float]:
    reply = server.post("/v1/completions", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def scored_ids(model: str) -> list[int]:
    """A text that the model knows, and then one that it does not, whose scores show any change of weights."""
    case = text_cases(model)["china"]
    return [*case["prompt_ids"], *case["output_ids"], *range(300, 900, 13)]


def plain_logprobs(
    judge: str, glim: Glim, folder: Path, model: str, arrays: Mapping[str, Floats]
) -> list[float]:
    """The scores of scored_ids() by these arrays in float32, according to transformers or to glim's CPU."""
    config, ids = read_floats(model)[0], scored_ids(model)
    mtp_layer = f".layers.{text_config(config)['num_hidden_layers']}."
    write_model(folder, model, config, {n: as_stored(x) for n, x in arrays.items() if mtp_layer not in n})
    if judge == "glim":
        with glim.serve(folder, "--device", "cpu", "--dtype", "float32", *SMALL) as server:
            return served_logprobs(server, ids)
    from .reference import Reference

    rows = Reference(folder).logprobs(ids)
    return [float(rows[i, token]) for i, token in enumerate(ids[1:])]


def need_judge(judge: str) -> None:
    if judge == "transformers":
        pytest.importorskip("torch", reason="comparing with transformers needs torch")


def exact_flags(glim: Glim) -> list[object]:
    return [*SMALL, *(["--dtype", "float32"] if glim.device == "cpu" else [])]


def assert_scores(
    glim: Glim, server: Server, model: str, expected: Sequence[float], *, rounds_to_fp8: bool = False
) -> None:
    """With the tolerances of tiny/README.md, for a server that was given exact_flags()."""
    error = np.abs(np.subtract(served_logprobs(server, scored_ids(model)), expected)).mean()
    print(f"mean error {error:.5f}")
    on_a_gpu = tolerances(glim.device, model, "bfloat16")[0] if rounds_to_fp8 else 0.15
    assert error < (0.001 if glim.device == "cpu" else on_a_gpu)


def assert_answers(server: Server, model: str, names: Sequence[str] = ANSWERED) -> None:
    for case in (text_cases(model)[name] for name in names):
        reply = server.post("/v1/chat/completions", **case["request"], temperature=0, return_token_ids=True)
        assert reply["prompt_token_ids"] == case["prompt_ids"], case["name"]
        assert reply["choices"][0]["token_ids"] == case["output_ids"], case["name"]
