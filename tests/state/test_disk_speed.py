"""How fast a long conversation comes back from the disk tier after a restart, beside a plain read of its files.

The model has random weights and is very narrow, but its pages and snapshots are as large as GLM-5.3-Flash's. A CPU
would still take hours to prefill 128k tokens, so the server computes one page and one snapshot, and the test
stores copies of those under the keys of the whole prompt. pytest's --basetemp chooses the disk.
"""

import hashlib
import json
import mmap
import os
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.layouts import tier_flags

msgspec = pytest.importorskip("msgspec")
zmq = pytest.importorskip("zmq")

from support.kv_events import PAGE, endpoint_of, events_flags, replay, zmq_socket  # noqa: E402

pytestmark = pytest.mark.benchmark

CONFIG = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "num_hidden_layers": 45,
    "layer_types": ["deepseek_sparse_attention" if i % 4 == 3 else "linear_attention" for i in range(45)],
    "kv_lora_rank": 512,
    "index_head_dim": 128,
    "index_kpool": 4,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "max_position_embeddings": 1 << 20,
    "first_k_dense_replace": 1,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "num_attention_heads": 1,
    "index_n_heads": 4,
    "hc_mult": 2,
    "vocab_size": 48,
} | dict.fromkeys(
    [
        "hidden_size",
        "intermediate_size",
        "moe_intermediate_size",
        "q_lora_rank",
        "qk_nope_head_dim",
        "v_head_dim",
        "index_topk",
    ],
    16,
)
RECORD = struct.Struct("<4sIQ32s32sI")  # of format version 1, without the record's own checksum
N_RUNS = 3
READ_BYTES = 4 << 20


def keys_of(prompt):
    keys = [hashlib.sha256(b"S").digest()]
    for end in range(PAGE, len(prompt), PAGE):
        keys.append(
            hashlib.sha256(b"P" + keys[-1] + struct.pack(f"<{PAGE}i", *prompt[end - PAGE : end])).digest()
        )
    return keys[1:]


def store_copies(store, kind, keys):
    """Replaces the one block of that kind with a copy for each key."""
    index, data = store / f"rank0-{kind}.index", store / f"rank0-{kind}.data"
    magic, version, _, store_id, _, crc = RECORD.unpack(index.read_bytes()[:-4])
    records = [RECORD.pack(magic, version, serial, store_id, key, crc) for serial, key in enumerate(keys)]
    index.write_bytes(b"".join(record + struct.pack("<I", zlib.crc32(record)) for record in records))
    block = data.read_bytes()
    with data.open("wb") as file:
        file.writelines(block for _ in keys)


def drop_from_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_plain_read(files, flags, n_threads):
    def read_share(first):
        with mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            for path in files:
                file = os.open(path, os.O_RDONLY | flags)
                for offset in range(first * READ_BYTES, path.stat().st_size, n_threads * READ_BYTES):
                    assert os.preadv(file, [memory], offset) > 0
                os.close(file)

    drop_from_page_cache(files)
    start = time.monotonic()
    with ThreadPoolExecutor(n_threads) as pool:
        list(pool.map(read_share, range(n_threads)))
    return time.monotonic() - start


def time_restore(server, prompt):
    """From sending the request until the KV events say that its prefix is in host memory."""
    body = json.dumps({"prompt": prompt, "max_tokens": 1})
    start = time.time()
    reply = server.http.post("/v1/completions", content=body)
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1
    with zmq_socket(zmq.DEALER) as socket:
        socket.connect(endpoint_of(server, "replayed"))
        batches = [msgspec.msgpack.decode(payload) for _, _, payload in replay(socket, 0)]
    return min(at for at, events, _ in batches if any(event["medium"] == "CPU" for event in events)) - start


@pytest.mark.parametrize("n_tokens", [8 << 10, 128 << 10])
def test_restoring_a_conversation_after_a_restart(glim, tmp_path, n_tokens):
    if glim.is_sanitized:
        pytest.skip("times mean nothing under sanitizers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tier_bytes = 2 * n_tokens * (13 << 10) + (512 << 20)  # half goes to pages, at under 13 KiB a token
    flags = [
        "--load-format",
        "dummy",
        "--skip-tokenizer-init",
        "--enable-prompt-tokens-details",
        "--device",
        "cpu",
    ]
    flags += ["--max-num-seqs", 1, "--max-model-len", n_tokens + PAGE, "--max-num-batched-tokens", 2 * PAGE]
    flags += ["--num-gpu-blocks-override", n_tokens // PAGE + 1]
    flags += [*tier_flags(tier_bytes, tmp_path, tier_bytes), *events_flags()]
    prompt = [i % CONFIG["vocab_size"] for i in range(n_tokens + 1)]
    with glim.serve(tmp_path, *flags) as server:
        server.post("/v1/completions", prompt=prompt[: PAGE + 1], max_tokens=1)
    store, keys = tmp_path / "glim-kv-cache", keys_of(prompt)
    store_copies(store, "pages", keys)
    store_copies(store, "snapshots", keys[-1:])
    files = list(store.glob("*.data"))
    gigabytes = sum(path.stat().st_size for path in files) / 1e9

    buffered, direct, restored = [], [], []
    for _ in range(N_RUNS):
        buffered.append(time_plain_read(files, 0, 1))
        direct.append(time_plain_read(files, os.O_DIRECT, 8))
        with glim.serve(tmp_path, *flags) as server:
            drop_from_page_cache(files)
            restored.append(time_restore(server, prompt))
    for path in files:
        path.unlink()
    print(
        f"\n{n_tokens} tokens, {gigabytes:.2f} GB, best of {N_RUNS}: restored at {gigabytes / min(restored):.2f} GB/s, "
        f"which is {min(*buffered, *direct) / min(restored):.0%} of the faster plain read (goal: 70%); "
        f"one buffered reader {gigabytes / min(buffered):.2f} GB/s, eight direct readers {gigabytes / min(direct):.2f} GB/s"
    )
