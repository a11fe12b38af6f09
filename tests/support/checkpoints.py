"""Reads and writes checkpoints as plain bytes, so that a test can make any that it likes."""

import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VALUE_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview | None = None  # None leaves a hole in the file, which reads as zeros

    @property
    def n_bytes(self) -> int:
        return VALUE_BYTES[self.dtype] * math.prod(self.shape)


def read_shard(path: Path) -> dict[str, Stored]:
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            tensors[name] = Stored(
                entry["dtype"], tuple(entry["shape"]), content[start + begin : start + end]
            )
    return tensors


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in read_shard(path).items()}


def write_shard(path: Path, tensors: Mapping[str, Stored]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    # Widest first, as the safetensors library has it, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -VALUE_BYTES[item[1].dtype])
    end = 0
    for name, t in ordered:
        header[name] = {"dtype": t.dtype, "shape": t.shape, "data_offsets": [end, end + t.n_bytes]}
        end += t.n_bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, t in ordered:
            if t.data is not None:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(t.data)
        file.truncate(8 + len(text) + end)


def write_checkpoint(folder: Path, config: Any, tensors: Mapping[str, Stored], n_shards: int = 3) -> Path:
    """Assigns tensors to shards in turn, so that a weight and its scales land in different shards."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if n_shards == 1:
        write_shard(folder / "model.safetensors", tensors)
        return folder
    names, weight_map = sorted(tensors), {}
    for i in range(n_shards):
        file = f"model-{i + 1:05d}-of-{n_shards:05d}.safetensors"
        write_shard(folder / file, {name: tensors[name] for name in names[i::n_shards]})
        weight_map |= dict.fromkeys(names[i::n_shards], file)
    metadata = {"total_size": sum(t.n_bytes for t in tensors.values())}
    (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, sort_keys=True))
    return folder


def fine_tuned(model: Path, folder: Path, name_end: str) -> Path:
    """Copies a model, and changes one bit in every 64 bytes of the first tensor whose name ends so."""
    shutil.copytree(model, folder)
    for path in sorted(folder.glob("*.safetensors")):
        data = bytearray(path.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name.endswith(name_end):
                for offset in range(*entry["data_offsets"], 64):
                    data[start + offset] ^= 1
                path.write_bytes(data)
                return folder
    raise KeyError(name_end)
