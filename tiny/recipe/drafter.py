"""Trains a DFlash draft model for TARGET to count, and writes it to FOLDER: drafter.py TARGET FOLDER.

It needs the `speculators` library, whose model it trains and whose format it writes. It takes two minutes on
one CPU core. It has no Markov head and no selector, so all that it knows of the count comes from the target's
hidden states.
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from transformers import AutoTokenizer, Qwen3Config

import checkpoint
from network import Config, Network

TAPS = [2, 3]
BLOCK_SIZE = 4
TOPS = [99, 97, 90, 81, 73, 60, 44, 25]
N_STEPS, N_ANCHORS, LEARNING_RATE = 1500, 48, 4e-3
SHARED = ("embed_tokens.", "lm_head.", "verifier_")


def draft_config(target: Config) -> Any:
    text = target["text_config"]
    decoder = Qwen3Config(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        use_sliding_window=True,
        sliding_window=8,
        layer_types=["sliding_attention"],
        attn_implementation="eager",
    )
    return DFlashSpeculatorConfig(
        transformer_layer_config=decoder,
        draft_vocab_size=text["vocab_size"],
        block_size=BLOCK_SIZE,
        aux_hidden_state_layer_ids=TAPS,
        mask_token_id=checkpoint.TOKEN["[MASK]"],
        sliding_window_non_causal=True,
        speculators_config=SpeculatorsConfig(
            algorithm="dflash",
            default_proposal_method="greedy",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=BLOCK_SIZE - 1)],
            verifier=VerifierConfig(name_or_path=None, architectures=target["architectures"]),
        ),
    )


@torch.no_grad()
def example(target: Network, tokenizer: Any, top: int) -> tuple[Tensor, Tensor]:
    """A conversation's tokens, and the target's hidden states at the taps."""
    messages = [{"role": "user", "content": f"Count to {top}"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    answer = f"I stop at {top}.</think>{' '.join(map(str, range(1, top + 1)))}<|user|>"
    ids = torch.tensor([tokenizer.encode(prompt + answer)])
    streams, taps = target.w["embed_tokens.weight"][ids][:, :, None].expand(-1, -1, 4, -1), []
    for layer in range(max(TAPS)):
        streams = target.layer(streams, f"layers.{layer}.")
        if layer + 1 in TAPS:
            taps.append(streams.mean(2))
    return ids, torch.cat(taps, -1)


def block_loss(model: Any, ids: Tensor, taps: Tensor) -> Tensor:
    """The cross-entropy of the drafts at random anchors. The first draft counts most."""
    unused = taps[..., : model.hidden_size]
    _, logits, _, _, positions = model._backbone_forward(
        taps, ids, torch.ones_like(ids), unused, torch.zeros_like(ids), max_anchors=N_ANCHORS
    )
    losses = F.cross_entropy(logits[0], ids[0, positions], reduction="none").view(-1, BLOCK_SIZE)
    return (losses[:, 1:] * 0.6 ** torch.arange(BLOCK_SIZE - 1)).mean()


def main(target_folder: Path, folder: Path) -> None:
    torch.manual_seed(0)
    config = json.loads((target_folder / "config.json").read_text())
    target = Network(config["text_config"], checkpoint.read_weights(target_folder))
    tokenizer = AutoTokenizer.from_pretrained(target_folder)
    examples = [example(target, tokenizer, top) for top in TOPS]

    model = DFlashDraftModel(draft_config(config))
    model.load_state_dict(
        {name: target.w[name] for name in ("embed_tokens.weight", "lm_head.weight")}, strict=False
    )
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, total_steps=N_STEPS, pct_start=0.1
    )
    r = Random(0)
    for step in range(1, N_STEPS + 1):
        loss = block_loss(model, *r.choice(examples))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    model.config.save_pretrained(folder)
    # The library also saves a copy of its own source, which auto_map names.
    (folder / "config.py").unlink()
    saved = json.loads((folder / "config.json").read_text())
    del saved["auto_map"]
    checkpoint.write_json(folder / "config.json", saved)
    weights = {name: x.bfloat16() for name, x in model.state_dict().items() if not name.startswith(SHARED)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
