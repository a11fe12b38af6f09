"""Vision encoders with random weights, in transformers and on disk. Importing this needs torch."""

import json

import torch
from transformers import Glm5NextVisionConfig, Glm5NextVisionModel

from .checkpoints import Stored, write_checkpoint
from .model_configs import RESIZED, flash, kda
from .random_model import model_tensors, sample_from_name

REAL_ENCODER = {
    "depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096, "out_hidden_size": 4096,
    "projection_intermediate_size": 10240,
}  # fmt: skip


def random_encoder(fields, device):
    torch.manual_seed(0)
    with torch.device(device):
        encoder = (
            Glm5NextVisionModel(Glm5NextVisionConfig(**fields, attn_implementation="sdpa"))
            .eval()
            .requires_grad_(False)
        )
    for name, x in encoder.named_parameters():
        x.normal_(float("norm" in name and "weight" in name), x[0].numel() ** -0.5 if x.dim() > 1 else 0.3)
        x.copy_(x.bfloat16())
    for block in encoder.blocks:
        block.norm1.variance_epsilon = block.norm2.variance_epsilon = 1e-6
    return encoder


def write_model(folder, fields, encoder, max_tokens):
    config = flash("K", RESIZED | kda(1) | {"hidden_size": fields["out_hidden_size"]})
    tensors = {t.name: Stored(t.dtype, t.shape, sample_from_name(t)) for t in model_tensors(config)}
    for name, x in encoder.named_parameters():
        data = x.bfloat16().flatten().view(torch.uint8).cpu().numpy().data
        tensors["model.visual." + name] = Stored("BF16", tuple(x.shape), data)
    write_checkpoint(folder, config | {"vision_config": fields, "image_token_id": 5}, tensors)
    (folder / "processor_config.json").write_text(
        json.dumps({"image_processor": {"max_image_tokens": max_tokens}})
    )
    return folder
