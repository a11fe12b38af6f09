"""Every GGUF type, value for value against the `gguf` library, on random blocks."""

import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support.gguf_models import TYPES


@pytest.mark.parametrize("name", TYPES)
def test_random_blocks_dequantise_as_in_the_gguf_library(glim, name):
    """Random bytes reach every code book entry and every field, which a quantiser's output may not."""
    kind, n_rows, n_in = Type[name], 256, 768
    blocks = np.random.default_rng(kind.value).integers(
        256, size=gguf.quant_shape_to_byte_shape((n_rows, n_in), kind), dtype=np.uint8
    )
    driver = Path(glim.command[-1]).parent / "tests/weights/dequantise"
    command = [driver, str(kind.value), str(n_rows), str(n_in)]
    result = subprocess.run(command, input=blocks.tobytes(), stdout=subprocess.PIPE, check=True)
    ours = np.frombuffer(result.stdout, np.float32).reshape(n_rows, n_in)
    with np.errstate(all="ignore"):
        theirs = gguf.dequantize(blocks, kind)
    is_finite = np.isfinite(theirs)
    if kind == Type.MXFP4:  # the exponent 255 stands for NaN, which ggml takes for a number
        is_finite &= (blocks[:, ::17] != 255).repeat(32, axis=1)
    assert is_finite.mean() > 0.9
    np.testing.assert_array_equal(ours[is_finite], theirs[is_finite])
