"""Runs a draft model in the `speculators` library, on hidden states from transformers. Importing this needs both,
and torch."""

import torch
from safetensors.torch import load_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from torch.nn.modules.module import register_module_forward_hook

from .draft_models import MASK_TOKEN, mask_embedding, sequences
from .reference import Reference


def _hidden_states(reference, ids):
    """The residual that enters each layer, and the last one's output. As in vLLM, Flash's streams are averaged."""
    states = [reference.parameters["embed_tokens.weight"][ids][None]]

    def save(module, _, output):
        if type(module).__name__.endswith("DecoderLayer"):
            x = output[0] if isinstance(output, tuple) else output
            states.append(x.mean(2) if x.dim() == 4 else x)

    with register_module_forward_hook(save):
        reference.logprobs(ids)
    return states


def _load(folder, reference, target, draft):
    config = SpeculatorModelConfig.from_dict(draft.speculators_config(target))
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.registry[draft.variant](config).eval()
    shared = {
        "embed_tokens.weight": reference.parameters["embed_tokens.weight"],
        "lm_head.weight": reference.head,
    }
    missing, unknown = model.load_state_dict(shared | load_file(folder / "model.safetensors"), strict=False)
    assert not unknown and all(name.startswith(("verifier_", "t2d")) for name in missing), (missing, unknown)
    if draft.has_mask_file:
        model.embed_tokens.weight[MASK_TOKEN] = torch.frombuffer(
            bytearray(mask_embedding(target)), dtype=torch.bfloat16
        )
    return model


def _run_block(model, reference, ids, draft):
    """The block's hidden states and logits. The library takes its anchors from the loss mask, and wants a block's
    room after each."""
    anchor, length = len(ids) - draft.n_drafts, len(ids) + 2
    padded = ids + [0, 0]
    states = _hidden_states(reference, padded)
    hidden, logits, *_ = model._backbone_forward(
        torch.cat([states[tap] for tap in draft.taps], -1),
        torch.tensor([padded]),
        (torch.arange(length) == anchor)[None],
        states[-1],
        torch.zeros(1, length, dtype=torch.long),
        max_anchors=1,
    )
    return hidden[0, -draft.n_drafts :], logits[0, -draft.n_drafts :]


def _draft_logits(model, reference, ids, draft):
    hidden, logits = _run_block(model, reference, ids, draft)
    previous = torch.tensor(ids[-draft.n_drafts :])
    whole = torch.full((draft.n_drafts, model.verifier_vocab_size), -torch.inf)
    if draft.variant == "dflash2":
        return whole.scatter(1, *model.candidate_selector.select(logits.log_softmax(-1), hidden, previous))
    if draft.variant == "dspark":
        logits = (
            logits
            + model.markov_head.block_bias(prev_token_ids=previous[None], hidden_states=hidden[None])[0]
        )
    whole[:, torch.arange(logits.shape[1]) + (0 if model.d2t is None else model.d2t)] = logits
    return whole


@torch.no_grad()
def reference_logits(target_folder, draft_folder, target, draft):
    """[drafts, sequences, the target's vocabulary], with -inf for the tokens that cannot be drafted."""
    reference = Reference(target_folder)
    model = _load(draft_folder, reference, target, draft)
    return torch.stack([_draft_logits(model, reference, ids, draft) for ids in sequences(target, draft)], 1)
