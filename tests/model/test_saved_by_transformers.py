"""Checkpoints whose config, tokenizer and chat template transformers has loaded and saved again.

`scripts/test current_transformers` runs this with the newest release, whose files users upload first.
"""

import shutil

import pytest

from support import TINY
from support.expected import MODELS
from support.float_models import SMALL, assert_answers

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("model", MODELS)
def test_a_saved_checkpoint_gives_the_same_answers(glim, tmp_path, model):
    folder = tmp_path / model
    shutil.copytree(
        TINY / model,
        folder,
        ignore=shutil.ignore_patterns("config.json", "tokenizer_config.json", "tokenizer.json", "*.jinja"),
    )
    for kind in (transformers.AutoConfig, transformers.AutoTokenizer):
        kind.from_pretrained(TINY / model).save_pretrained(folder)
    assert f'"transformers_version": "{transformers.__version__}"' in (folder / "config.json").read_text()
    with glim.serve(folder, *SMALL) as server:
        assert_answers(server, model)
