"""In float32, the logits of random draft models are those of the `speculators` library. Pass -s to see the errors."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.draft_models import CASES, OUTPUTS, mask_embedding, sequences, write_case

EXPECTED = json.loads(OUTPUTS.read_text())
TOLERANCE = 0.001
UNDRAFTED = -30000


def draft_logits(glim, name, target_folder, draft_folder):
    """A row for each draft of each sequence."""
    target, draft = CASES[name]
    program, output = Path(glim.command[-1]).parent / "tests/model/draft_logits", draft_folder / "logits"
    ids = [",".join(map(str, tokens)) for tokens in sequences(target, draft)]
    subprocess.run([program, target_folder, draft_folder, str(draft.n_drafts), output, *ids], check=True)
    return np.fromfile(output, np.float32).reshape(draft.n_drafts * len(ids), -1)


@pytest.mark.parametrize("config_format", ["speculators", "authors"])
@pytest.mark.parametrize("name", CASES)
def test_the_best_logits_are_the_stored_ones(glim, tmp_path, name, config_format):
    logits = draft_logits(glim, name, *write_case(tmp_path, name, config_format))
    ids, expected = (np.array(EXPECTED[name][key]) for key in ("ids", "logits"))
    assert np.abs(np.take_along_axis(logits, ids, 1) - expected).max() < TOLERANCE
    assert np.abs(-np.sort(-logits)[:, : ids.shape[1]] - expected).max() < TOLERANCE


@pytest.mark.extended
@pytest.mark.parametrize("name", CASES)
def test_every_logit_is_the_librarys(glim, tmp_path, name):
    pytest.importorskip("speculators")
    from support.draft_reference import reference_logits

    folders = write_case(tmp_path, name)
    expected = reference_logits(*folders, *CASES[name]).flatten(0, 1).clamp(min=UNDRAFTED).numpy()
    error = np.abs(draft_logits(glim, name, *folders) - expected).max()
    print(f"\n{name}: the greatest error is {error:.6f}")
    assert error < TOLERANCE


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_mask_embedding_is_read_as_torch_saves_it(glim, tmp_path, dtype):
    torch = pytest.importorskip("torch")
    folders = write_case(tmp_path, "dflash2")
    expected = draft_logits(glim, "dflash2", *folders)
    vector = torch.frombuffer(bytearray(mask_embedding(CASES["dflash2"][0])), dtype=torch.bfloat16)
    vector = vector.to(getattr(torch, dtype))
    for state in (vector, {"mask_token_id": 7, "embedding": vector[None]}):
        torch.save(state, folders[1] / "mask_embedding.pt")
        assert np.array_equal(draft_logits(glim, "dflash2", *folders), expected)
