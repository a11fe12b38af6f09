"""Images for tests, and what glim makes of them."""

import base64
import io
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

TOKEN_SIDE = 28


def random_image(width: int, height: int, seed: int = 0) -> Image.Image:
    """Coloured patches with noise, so that a wrong scaling or rotation changes the result."""
    generator = np.random.default_rng([width, height, seed])
    blotches = Image.fromarray(generator.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))
    noise = generator.integers(-40, 41, (height, width, 3))
    return Image.fromarray((np.asarray(blotches) + noise).clip(0, 255).astype(np.uint8))


def encoded(image: Image.Image, kind: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(source: bytes | str) -> dict:
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else data_url(source)},
    }


@dataclass
class EncodedImage:
    pixels: np.ndarray
    embeddings: bytes
    seconds: float


def encode_images(
    glim, model: Path, files: list[bytes], folder: Path, dtype: str = "none"
) -> list[EncodedImage]:
    paths = [folder / str(i) for i in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)
    program = Path(glim.command[-1]).parent / "tests/model/encode_images"
    result = subprocess.run(
        [program, model, glim.device, dtype, *paths], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    seen = []
    for path, line in zip(paths, result.stdout.splitlines(), strict=True):
        columns, rows, seconds = line.split()
        pixels = np.fromfile(path.with_suffix(".pixels"), np.uint8)
        embeddings = b"" if dtype == "none" else path.with_suffix(".embeddings").read_bytes()
        seen.append(
            EncodedImage(
                pixels.reshape(int(rows) * TOKEN_SIDE, int(columns) * TOKEN_SIDE, 3),
                embeddings,
                float(seconds),
            )
        )
    return seen
