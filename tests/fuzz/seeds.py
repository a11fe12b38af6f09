"""usage: python -m fuzz.seeds FOLDER, from tests/. Writes each fuzzer's first inputs to FOLDER/TARGET."""

import json
import struct
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from PIL import Image

from support import TINY
from support.expected import MODELS, all_cases
from support.images import data_url, encoded, random_image
from support.tools import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS

CHAT, ANTHROPIC, RESPONSES, COMPLETIONS, COUNT, TOKENIZE, DETOKENIZE = range(7)
SIGNED, PADDED = 1, 2  # as in network.h
CALLED, CALLING = b"\0", b"\1"


def small_tokenizer():
    file = json.loads((TINY / "tiny-flash/tokenizer.json").read_text())
    vocabulary = {token: i for token, i in file["model"]["vocab"].items() if i < 262}
    file["model"] |= {"vocab": vocabulary, "merges": file["model"]["merges"][:6]}
    file["added_tokens"] = [token | {"id": 262 + i} for i, token in enumerate(file["added_tokens"][:2])]
    return file


def small_gguf():
    model = small_tokenizer()["model"]
    sizes = {
        "block_count": 1,
        "embedding_length": 32,
        "feed_forward_length": 32,
        "context_length": 64,
        "vocab_size": 262,
    }
    sizes |= {
        "expert_count": 2,
        "expert_used_count": 1,
        "expert_feed_forward_length": 32,
        "leading_dense_block_count": 1,
    }
    attention = {
        "head_count": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "key_length_mla": 64,
        "value_length_mla": 32,
    }
    attention |= {"indexer.head_count": 1, "indexer.key_length": 64, "indexer.top_k": 8}
    sizes |= {"rope.dimension_count": 32} | {f"attention.{key}": x for key, x in attention.items()}
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder) / "small.gguf", "glm-dsa")
        for key, size in sizes.items():
            writer.add_uint32(f"glm-dsa.{key}", size)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("glm4")
        writer.add_token_list(list(model["vocab"]))
        writer.add_token_types([1] * len(model["vocab"]))
        writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in model["merges"]])
        writer.add_eos_token_id(0)
        writer.add_chat_template("{{ messages }}")
        writer.add_tensor("output_norm.weight", np.ones(32, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def image_files():
    picture, exif = random_image(9, 5), Image.Exif()
    exif[0x112] = 6
    files = [encoded(picture, kind, exif=exif) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
    files += [encoded(picture.convert("CMYK"), "JPEG", progressive=True), encoded(picture.convert("P"))]
    return [
        *files,
        encoded(picture, "WEBP", lossless=True, save_all=True, append_images=[picture.rotate(180)]),
    ]


def requests():
    url, said = data_url(image_files()[0]), {"role": "user", "content": "a"}
    sampling = {
        "stream": True,
        "stop": ["b"],
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 3,
        "seed": 1,
        "n": 2,
    }
    sampling |= {"logit_bias": {"5": 1}, "stream_options": {"include_usage": True}, "return_token_ids": True}
    used = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "image", "source": {"type": "url", "url": url}}],
    }
    turns = [
        said,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "t"}, used]},
        {"role": "user", "content": [result]},
    ]
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": url}],
    }
    ticket = {"id": "0" * 16, "token": "0" * 32, "sources": [{"host": "127.0.0.1", "port": 1}]}
    bodies = [
        (CHAT, case["request"]) for case in all_cases("tiny-flash").values() if len(case["prompt_ids"]) < 200
    ]
    bodies += [
        (
            CHAT,
            {"messages": [said], "tools": CHAT_TOOLS, "tool_choice": "required", "logprobs": True} | sampling,
        ),
        (
            CHAT,
            {
                "messages": [said],
                "response_format": {"type": "json_object"},
                "chat_template_kwargs": {"enable_thinking": False},
            },
        ),
        (
            ANTHROPIC,
            {"messages": turns, "system": "s", "max_tokens": 9, "tools": ANTHROPIC_TOOLS, "stream": True},
        ),
        (
            RESPONSES,
            {"input": [said, call, output], "instructions": "s", "tools": RESPONSES_TOOLS, "stream": True},
        ),
        (COMPLETIONS, {"prompt": [[1, 2], [3]], "logprobs": 2} | sampling),
        (
            COMPLETIONS,
            {"prompt": "a", "kv_transfer_params": {"do_remote_prefill": True, "tickets": [ticket]}},
        ),
        (COUNT, {"messages": turns}),
        (TOKENIZE, {"prompt": "a", "return_token_strs": True}),
        (DETOKENIZE, {"tokens": [1, 2]}),
    ]
    return [bytes([dialect]) + json.dumps(body | {"model": "m"}).encode() for dialect, body in bodies]


def part(data=b"", flags=0):
    return struct.pack("<BH", flags, len(data)) + data


def rendezvous():
    """Each part changes the rank and the channel in the hello for rank 2's first channel."""
    lines = [part(bytes(104) + struct.pack("<ii", i // 4, i % 4), SIGNED) for i in range(8)]
    return [CALLED + part() + b"".join(lines), CALLED + 2 * lines[0], CALLING + 4 * part(bytes(16), PADDED)]


def ranks():
    commands = struct.pack("<qQ", 0, 512) + bytes(512) + struct.pack("<qQ", 2, 3) + b"abc"
    return [
        part(commands)
        + part(b"".join(struct.pack("<qQ?519sQ", kind, 5, True, 519 * b"?", 0) for kind in kinds))
        for kinds in [(0, 1, 3), (2,)]
    ]


def handovers():
    """The heads are the first, the count and the whole number, for each kind of state. The layers follow."""

    def heads(first, count):
        return struct.pack("<20i", *(0, 1, 1) * 2, first, count, 4, 0, 1, 1, *(first, count, 4) * 2, 0, 3)

    def hello(purpose):
        return bytes(48) + struct.pack("<q", purpose) + bytes(80)

    def request(address, caching=b""):
        return (
            hello(0) + caching + b"\0\1" + struct.pack("<Qii", 9, 4096, len(address)) + heads(2, 1) + address
        )

    def replies(route):
        granted = bytes(16) + struct.pack("<iiQii", 0, 0, 5, 2, 4096)
        return b"".join(part(granted + heads(first, 2) + b"\0" + route, PADDED) for first in (0, 2))

    return [
        CALLED + part(request(b"anywhere"), PADDED) + part(request(b"anywhere"), SIGNED | PADDED),
        CALLED + part(hello(1), SIGNED) + part(request(b""), SIGNED | PADDED),
        CALLED + part(hello(2), SIGNED),
        CALLED + part(request(b"", b"\4" + struct.pack("<16xi", 1)), SIGNED | PADDED),
        CALLING + replies(b"\2" + struct.pack("<I", 8) + b"anywhere"),
        CALLING + replies(b"\3"),
    ]


def write_seeds(folder):
    templates = [(TINY / model / "chat_template.jinja").read_bytes() for model in MODELS]
    templates += [
        b"{% macro m(a, b=2) %}{{ a[::-1] ~ b * 3 }}{% endmacro %}{% set n = namespace(x=[1, {'a': 2.5}]) %}"
        b"{% for i in range(3) if i % 2 == 0 %}{{ m('ab') | trim | length }}{{ loop.index }}{% endfor %}"
        b"{{ n.x | tojson(indent=2) }}{{ 'a,b'.split(',') | sort | unique | join('-') if tools is defined else 7 // 2 }}"
    ]
    seeds = {
        "config": [(TINY / model / "config.json").read_bytes() for model in [*MODELS, "tiny-flash-dflash"]]
        + [b'{"model_type": "qwen3"}'],
        "safetensors": [
            safetensors.numpy.save({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.uint8)}, {"c": "d"})
        ],
        "gguf": [small_gguf()],
        "tokenizer": [json.dumps(small_tokenizer()).encode()],
        "image": image_files(),
        "jinja": templates,
        "request": requests(),
        "rendezvous": rendezvous(),
        "rank": ranks(),
        "handover": handovers(),
        "output": [case["output_text"].encode()[:300] for case in all_cases("tiny-flash").values()]
        + [
            b'</think><tool_call>f<arg_key>o</arg_key><arg_value>{"a": [1]}</arg_value><arg_key>s</arg_key><arg_value>"'
        ],
    }
    for target, files in seeds.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for i, file in enumerate(files):
            (folder / target / f"seed-{i}").write_bytes(file)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
