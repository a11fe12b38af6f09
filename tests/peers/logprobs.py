"""Asks glim or vLLM for log-probabilities, in requests that both take."""

import statistics


def complete(server, prompt, max_tokens, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
    reply = server.http.post("/v1/completions", json=body | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def generate(server, prompt, count):
    """The prompt with a sampled continuation, and the log-probabilities that decode gave to the new tokens."""
    fields = {"temperature": 1, "top_p": 1, "seed": 1, "logprobs": 1, "return_tokens_as_token_ids": True}
    choice = complete(server, prompt, count, **fields)
    return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]


def score(server, ids):
    """The log-probability that prefill gives to each token after the first."""
    entries = complete(server, ids, 1, prompt_logprobs=1)["prompt_logprobs"]
    return [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], entries[1:], strict=True)]


def mean_difference(ours, theirs):
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))
