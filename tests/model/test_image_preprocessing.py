"""From a file to the vision encoder's pixels, against Pillow and transformers' processor."""

import json
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import TINY
from support.images import TOKEN_SIDE, encode_images, encoded, random_image

FLASH = TINY / "tiny-flash"
ORIENTATION = 0x112


def processed(image, settings):
    """Reassembles the reference's patches into an image, with levels from 0 to 255."""
    from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil

    processor = Glm5NextImageProcessorPil(**settings)
    result = processor(images=[image], do_normalize=False, do_rescale=False, return_tensors="np")
    [(_, rows, columns)] = result["image_grid_thw"]
    patches = result["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[:, :, :, :, :, 0]
    return patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 14, columns * 14, 3)


@pytest.mark.parametrize("max_tokens", [64, 8000])
def test_awkward_sizes_match_the_processor(glim, tmp_path, max_tokens):
    settings = json.loads((FLASH / "processor_config.json").read_text())["image_processor"]
    settings["max_image_tokens"] = max_tokens
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (tmp_path / "config.json").symlink_to(FLASH / "config.json")
    generator = random.Random(1)
    sizes = [(1, 1), (5, 300), (112, 112), (113, 111), (225, 224), (1900, 17), (1920, 1080)]
    sizes += [(generator.randint(4, 700), generator.randint(4, 700)) for _ in range(20)]
    images = [random_image(*size) for size in sizes]
    files = [encoded(image, compress_level=0) for image in images]
    for image, seen in zip(images, encode_images(glim, tmp_path, files, tmp_path), strict=True):
        expected = processed(image, settings)
        assert seen.pixels.shape == expected.shape, image.size
        # Pillow rounds each pass with more bits than torchvision does, which test_vision_encoder.py holds to one level.
        differences = np.abs(seen.pixels - expected.astype(int))
        assert differences.max() <= 2 and (differences > 1).mean() < 0.001, image.size


def sixteen_bit_png(levels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = levels.shape
    rows = b"".join(b"\0" + row.tobytes() for row in (levels.astype(int) * 257).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def turned(image, kind, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return encoded(image, kind, exif=exif)


def test_files_as_people_have_them_look_as_in_pillow(glim, tmp_path):
    image = random_image(6 * TOKEN_SIDE, 4 * TOKEN_SIDE)
    translucent = image.copy()
    translucent.putalpha(random_image(*image.size, seed=1).convert("L"))
    files = {
        "JPEG": encoded(image, "JPEG"),
        "progressive": encoded(image, "JPEG", progressive=True),
        "CMYK": encoded(image.convert("CMYK"), "JPEG"),
        "grey JPEG": encoded(image.convert("L"), "JPEG"),
        "grey PNG": encoded(image.convert("L")),
        "one bit": encoded(image.convert("1")),
        "palette": encoded(image.convert("P")),
        "palette with a clear colour": encoded(image.quantize(8), transparency=3),
        "translucent PNG": encoded(translucent),
        "translucent grey": encoded(translucent.convert("LA")),
        "16 bits": sixteen_bit_png(np.asarray(image)),
        "interlaced GIF": encoded(image, "GIF", interlace=True),
        "GIF with a clear colour": encoded(image.quantize(8), "GIF", interlace=False, transparency=3),
        "WebP": encoded(image, "WEBP"),
        "translucent WebP": encoded(translucent, "WEBP", lossless=True),
        "animation": encoded(image, "WEBP", save_all=True, append_images=[image.rotate(180)], lossless=True),
    }
    files |= {
        f"{kind} turned {i}": turned(image, kind, i) for kind in ("JPEG", "PNG", "WEBP") for i in range(1, 9)
    }
    for index, (name, seen) in enumerate(
        zip(files, encode_images(glim, FLASH, list(files.values()), tmp_path), strict=True)
    ):
        with Image.open(tmp_path / str(index)) as opened:
            upright = ImageOps.exif_transpose(opened).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        assert np.abs(seen.pixels - np.asarray(expected, int)).max() <= 1, name
