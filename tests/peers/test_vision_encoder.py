"""The whole vision tower on a screenshot, against transformers and cuBLASLt's BF16 rate."""

from statistics import median

import torch
from transformers import Glm5NextImageProcessor

from peers.timing import microseconds, random_bf16, wall_milliseconds
from support.images import encode_images, encoded, random_image
from support.vision_encoders import REAL_ENCODER, random_encoder, write_model

N_RUNS, SIDE = 5, 8192


def count_flops(tower, n_patches):
    flops = REAL_ENCODER["depth"] * 4 * n_patches**2 * REAL_ENCODER["hidden_size"]
    for name, x in tower.named_parameters():
        n_rows = n_patches // 4 if name.startswith(("merger", "downsample")) else n_patches
        flops += 2 * n_rows * x.numel() * (x.dim() > 1)
    return flops


def test_a_screenshot(glim, tmp_path):
    tower = random_encoder(REAL_ENCODER, "cuda")
    model = write_model(tmp_path / "model", REAL_ENCODER, tower, 8000)
    pictures = [random_image(1920, 1080, seed) for seed in range(N_RUNS + 1)]
    seen = encode_images(glim, model, [encoded(x, compress_level=0) for x in pictures], tmp_path, "bfloat16")
    ours = 1000 * median(x.seconds for x in seen[1:])

    with torch.device("cpu"):
        inputs = Glm5NextImageProcessor()(images=pictures[:1], return_tensors="pt").to("cuda")
    tower.bfloat16()
    theirs = wall_milliseconds(lambda: tower(inputs.pixel_values, inputs.image_grid_thw))
    square = random_bf16(SIDE, SIDE)
    [gemm] = microseconds([lambda: square @ square.t()])
    share = count_flops(tower, len(inputs.pixel_values)) / (2 * SIDE**3) * gemm / (1000 * ours)
    print(
        f"\nvision encoder: glim {ours:.1f} ms, transformers {theirs:.1f}; {share:.0%} of the BF16 rate (goal 45%)",
        end=" ",
    )
