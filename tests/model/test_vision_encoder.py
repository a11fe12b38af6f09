"""The vision encoder against transformers', with random weights. Pass `-s` to see the errors."""

import pytest

from support.images import encode_images, encoded, random_image

torch = pytest.importorskip("torch", reason="comparing with transformers needs torch")
pytest.importorskip("torchvision", reason="the reference processor needs it")

from transformers import Glm5NextImageProcessor  # noqa: E402

from support.vision_encoders import REAL_ENCODER, random_encoder, write_model  # noqa: E402

ENCODERS = {
    "tiny": {"depth": 2, "hidden_size": 128, "num_heads": 2, "intermediate_size": 256, "out_hidden_size": 256,
             "projection_intermediate_size": 256},
    "without biases": {"depth": 3, "hidden_size": 192, "num_heads": 3, "intermediate_size": 208,
                       "out_hidden_size": 384, "projection_intermediate_size": 144, "attention_bias": False},
    "real widths": REAL_ENCODER | {"depth": 2},
}  # fmt: skip
SIZES, MAX_TOKENS = [(37, 23), (150, 201), (611, 97), (1000, 777)], 150


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ENCODERS)
def test_pixels_and_embeddings_match_transformers(glim, tmp_path, name, dtype):
    if (glim.device, dtype) == ("cuda", "float32"):
        pytest.skip("a GPU computes in BF16")
    fields, kind = ENCODERS[name] | {"swiglu_limit": 2.0}, getattr(torch, dtype)
    encoder, processor = (
        random_encoder(fields, glim.device),
        Glm5NextImageProcessor(max_image_tokens=MAX_TOKENS),
    )
    model = write_model(tmp_path / "model", fields, encoder, MAX_TOKENS)
    images = [random_image(*size) for size in SIZES]
    for image, seen in zip(
        images, encode_images(glim, model, [encoded(x) for x in images], tmp_path, dtype), strict=True
    ):
        inputs = processor(images=[image], return_tensors="pt").to(glim.device)
        ours = processor(images=[seen.pixels], do_resize=False, return_tensors="pt").to(glim.device)
        level = 1 / (255 * min(processor.image_std))
        assert (ours.pixel_values - inputs.pixel_values).abs().max() <= 1.001 * level

        exact = encoder(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        with torch.autocast(glim.device, torch.bfloat16):
            rounded = encoder(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        embeddings = (
            torch.frombuffer(bytearray(seen.embeddings), dtype=kind).view(exact.shape).to(glim.device)
        )
        error, rounding = (((x.float() - exact).norm() / exact.norm()).item() for x in (embeddings, rounded))
        print(f"\n{image.size}: glim {error:.6f}, transformers in BF16 {rounding:.6f}", end=" ")
        assert error <= (1e-4 if dtype == "float32" else 2 * rounding)
