"""A model that writes what a test tells it to, with the tiny models' tokenizer and chat template.

Its one layer is all zeros, so each token alone chooses the next. A script can therefore use a token twice only
with the same successor, and one that comes back to an earlier token repeats from there for ever.
"""

import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from .checkpoints import Stored, write_checkpoint
from .model_configs import dense, text_config
from .paths import TINY
from .random_model import model_tensors

SOURCE = TINY / "tiny-flash"
WIDTH = 128
ONE, FOUR = b"\x80\x3f", b"\x80\x40"  # in BF16


def write_scripted_model(folder: Path, script: Sequence[int]) -> Path:
    """The script begins with the prompt's last token."""
    n_tokens = text_config(json.loads((SOURCE / "config.json").read_text()))["vocab_size"]
    sizes = {"vocab_size": n_tokens, "hidden_size": WIDTH, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = dense("Llama", sizes)
    successors: dict[int, int] = {}
    for token, successor in itertools.pairwise(script):
        assert successors.setdefault(token, successor) == successor, f"token {token} has two successors"

    embedding, head = bytearray(2 * n_tokens * WIDTH), bytearray(2 * n_tokens * WIDTH)
    for column, (token, successor) in enumerate(successors.items()):
        for matrix, row, value in ((embedding, token, ONE), (head, successor, FOUR)):
            start = 2 * (row * WIDTH + column)
            matrix[start : start + 2] = value
    data = {"model.embed_tokens.weight": embedding, "lm_head.weight": head, "model.norm.weight": ONE * WIDTH}
    tensors = {
        t.name: Stored(t.dtype, t.shape, bytes(data[t.name]) if t.name in data else None)
        for t in model_tensors(config)
    }
    write_checkpoint(folder, config, tensors, n_shards=1)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        shutil.copy(SOURCE / name, folder)
    return folder
