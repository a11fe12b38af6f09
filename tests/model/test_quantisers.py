"""A tiny model as each format's own library packs it, against the weights as that library dequantises them."""

import pytest

from support.float_models import assert_scores, exact_flags, plain_logprobs, write_model
from support.quantisers import LIBRARY_UPLOADS
from support.uploads import make_upload

# The libraries warn of their own deprecations as they are imported.
pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore")]

MODEL = "tiny-dsa"


@pytest.mark.parametrize("upload", LIBRARY_UPLOADS)
def test_a_librarys_tensors_match_its_own_dequantised_weights(glim, tmp_path, upload):
    """transformers scores the dequantised weights, so glim has no part in what is expected."""
    config, tensors, arrays = make_upload(MODEL, upload, LIBRARY_UPLOADS)
    expected = plain_logprobs("transformers", glim, tmp_path / "plain", MODEL, arrays)
    folder = write_model(tmp_path / "upload", MODEL, config, tensors)
    with glim.serve(folder, *exact_flags(glim), "-tp", 2 if glim.device == "cpu" else 1) as server:
        assert_scores(glim, server, MODEL, expected, rounds_to_fp8="fp8" in upload)
