"""A real model from the Hub gives transformers' greedy tokens in float32, through its own chat template.

It takes minutes, and needs torch and the Hub or its cache. Pass -s to see the model and the error.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.paths import shared_path

torch = pytest.importorskip("torch", reason="comparing with transformers needs torch")
transformers = pytest.importorskip(
    "transformers", minversion="5.17", reason="this compares with transformers"
)
hub = pytest.importorskip("huggingface_hub")

REPOSITORIES = ["Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"]  # the first that the Hub serves
N_PROMPTS, N_GENERATED = 20, 32


@pytest.fixture(scope="module")
def folder():
    problems = []
    for repository in REPOSITORIES:
        try:
            return Path(
                hub.snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
            )
        except OSError as problem:
            problems.append(f"{repository}: {type(problem).__name__}")
    pytest.skip(f"the Hub served none of the models ({'; '.join(problems)})")


def ask(server, messages):
    reply = server.post(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=N_GENERATED, logprobs=True,
        return_token_ids=True,
    )  # fmt: skip
    choice = reply["choices"][0]
    return (
        reply["prompt_token_ids"],
        choice["token_ids"],
        [x["logprob"] for x in choice["logprobs"]["content"]],
    )


def test_greedy_tokens_match_transformers_on_gsm8k(glim, folder):
    """One pass over a prompt and glim's answer shows transformers' choice after each of its prefixes."""
    lines = shared_path("data/gsm8k/test.jsonl").read_text().splitlines()[:N_PROMPTS]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    flags = [
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--max-model-len",
        1024,
        "--num-gpu-blocks-override",
        128,
    ]
    with glim.serve(folder, *flags) as server, ThreadPoolExecutor(N_PROMPTS) as pool:
        answers = list(pool.map(lambda messages: ask(server, messages), chats))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    errors = []
    for messages, (prompt, ids, logprobs) in zip(chats, answers, strict=True):
        assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert len(ids) == N_GENERATED or ids[-1] == tokenizer.eos_token_id
        with torch.no_grad():
            best = (
                model(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids))
                .logits[0]
                .log_softmax(-1)
                .max(-1)
            )
        assert ids == best.indices.tolist()
        errors += (best.values - torch.tensor(logprobs)).abs().tolist()
    print(
        f"\n{folder.parts[-3]}: {len(errors)} tokens agree; the worst log-probability is off by {max(errors):.6f}"
    )
    assert max(errors) < 0.001
