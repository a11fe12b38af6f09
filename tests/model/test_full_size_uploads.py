"""Popular uploads at full size, as sparse files with the real configs, through `glim plan`.

They are stand-ins: the names and shapes are those of the official release, in each upload's formats.
"""

import functools
import json
import math
import os
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support import shared_path
from support.checkpoints import Stored, write_checkpoint
from support.gguf_models import SyntheticFlash
from support.gguf_variants import respell_as_ds4
from support.released import FLASH_LAYERS, listed_tensors
from support.uploads import (
    ANY,
    ROUTED,
    awq,
    block_fp8,
    gptq,
    maker_for,
    modelopt_nvfp4,
    mxfp4,
    mxfp8,
    pack_quantized,
    w4afp8,
)

pytestmark = pytest.mark.skipif(
    "GLIM_FULL_SIZE" not in os.environ, reason="`scripts/test uploads` runs these"
)
DRAFTS = ["--speculative-config.method", "mtp"]
MODELS = {
    "GLM-5.3-Flash": (FLASH_LAYERS, 288),
    "GLM-5.2": ({"indexer": [0, 1, *range(2, 78, 4), 78]}, 256),
}
TEXT = r"^(?!.*visual).*"
UPLOADS = {
    "nvfp4-with-mxfp8": (
        "GLM-5.3-Flash",
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
        {
            rf"layers\.45\..*({ANY})|lm_head": mxfp8,
            ROUTED: modelopt_nvfp4,
            "shared_experts|q_[ab]_proj": functools.partial(block_fp8, is_modelopt=True),
        },
    ),
    "quark-mxfp4": (
        "GLM-5.3-Flash",
        {"quant_method": "quark"},
        {rf"layers\.45\.mlp{ROUTED}": block_fp8, ROUTED: mxfp4},
    ),
    "auto-round": (
        "GLM-5.3-Flash",
        {"quant_method": "auto-round", "bits": 4, "sym": True, "packing_format": "auto_round:auto_gptq"},
        {f"{TEXT}({ANY})": gptq},
    ),
    "gptq": ("GLM-5.3-Flash", {"quant_method": "gptq", "bits": 4, "group_size": 128}, {ROUTED: gptq}),
    "awq": ("GLM-5.3-Flash", {"quant_method": "awq", "bits": 4, "version": "gemm"}, {ROUTED: awq}),
    "int4-int8-mix": (
        "GLM-5.2",
        {"quant_method": "compressed-tensors"},
        {
            rf"layers\.78\..*({ANY})": functools.partial(pack_quantized, bits=8, group=-1),
            ROUTED: functools.partial(pack_quantized, bits=4, group=128),
            ANY: functools.partial(pack_quantized, bits=8, group=128),
        },
    ),
    "w4afp8": ("GLM-5.2", {"quant_method": "w4afp8", "group_size": 128}, {ROUTED: w4afp8, ANY: block_fp8}),
}


@functools.cache
def hollow_parts(maker, shape):
    """The tensors that a maker would give. Small matrices show which of their sizes grow with which side."""
    probes = [(256, 256), (512, 256), (256, 512)]
    square, taller, wider = (
        maker(np.random.default_rng(0).normal(size=s).astype(np.float32))[0] for s in probes
    )

    def full_size(small, tall, wide):
        side = shape[0] if tall > small else shape[1] if wide > small else 256
        return math.ceil(small * side / 256)

    return {
        name: Stored(t.dtype, tuple(map(full_size, t.shape, taller[name].shape, wider[name].shape)))
        for name, t in square.items()
    }


def planned_gigabytes(glim, path):
    result = glim.run("plan", path, "--host-memory", 2000, *DRAFTS)
    assert result.returncode == 0, result.stderr
    assert "concurrency" in result.stdout
    return float(re.search(r"weights +([\d.]+) GB", result.stdout)[1])


@pytest.mark.parametrize("upload", UPLOADS)
def test_a_safetensors_upload_is_planned_at_its_stored_size(glim, tmp_path, upload):
    model, settings, makers = UPLOADS[upload]
    config = json.loads(shared_path(f"models/{model}/config.json").read_text()) | {
        "quantization_config": settings
    }
    tensors = {}
    for name, t in listed_tensors(model, *MODELS[model], is_bf16=True).items():
        maker = maker_for(makers, name) if len(t.shape) == 2 else None
        parts = hollow_parts(maker, t.shape) if maker else {}
        tensors |= {name.removesuffix("weight") + suffix: x for suffix, x in parts.items()} or {name: t}
    planned = planned_gigabytes(glim, write_checkpoint(tmp_path / upload, config, tensors, 60))
    stored = sum(t.n_bytes for t in tensors.values()) / 1e9
    print(f"{upload}: {stored:.1f} GB stored, {planned} GB planned")
    assert planned == pytest.approx(stored, rel=0.01)


@pytest.mark.parametrize(
    ("name", "gate_and_up", "down"),
    [
        ("UD-IQ1_S", Type.IQ1_S, Type.IQ2_XXS),
        ("UD-IQ1_M", Type.IQ1_M, Type.IQ3_XXS),
        ("IQ1_S", Type.IQ1_S, Type.IQ1_S),
        ("Q4_0", Type.Q4_0, Type.Q4_1),
        ("MXFP4_MOE", Type.MXFP4, Type.MXFP4),
        ("ds4-Q2", Type.IQ2_XXS, Type.Q2_K),
    ],
)
def test_a_gguf_upload_is_planned_at_its_stored_size(glim, tmp_path, name, gate_and_up, down):
    made = SyntheticFlash(None, is_hollow=True, gate_and_up=gate_and_up, down=down)
    if name.startswith("ds4"):
        respell_as_ds4(made)
        files = [made.write(tmp_path / f"Flash-{name}.gguf")]
    else:
        files = [made.write(tmp_path / f"Flash-{name}.gguf", r"(?!blk\.45\.)")]
        files += [made.write(tmp_path / "mtp-Flash-Q4_0.gguf", r"blk\.45\.")]
        (tmp_path / "mtp-Flash-Q8_0.gguf").touch()
    planned = planned_gigabytes(glim, files[0])
    stored = sum(path.stat().st_size for path in files) / 1e9
    print(f"{name}: {stored:.1f} GB stored, {planned} GB planned")
    assert planned == pytest.approx(stored, rel=0.01)
