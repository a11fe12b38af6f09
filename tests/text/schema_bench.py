"""Samples outputs for every schema of JSONSchemaBench, and has Python's jsonschema judge them.

    .venv/bin/python tests/text/schema_bench.py PATH/TO/jsonschemabench/data [--sample N]

The outputs are random walks through each grammar's token masks, on the tiny models' vocabulary. The run fails
if any output is invalid, if a walk reaches a dead end, or if over 8% of the schemas are refused.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import jsonschema
from referencing import Registry
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[2]
TOKENIZER = ROOT / "tiny/tiny-flash/tokenizer.json"
MAX_REFUSED = 0.08
JUDGE_SECONDS = 5  # some of the schemas' own patterns backtrack for hours in Python


def ask(driver, **request):
    driver.stdin.write(json.dumps(request).encode() + b"\n")
    driver.stdin.flush()
    return json.loads(driver.stdout.readline())


def give_up(*_):
    raise TimeoutError


def judge(schema, text):
    """Gives the verdict, and its reason."""
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        value = json.loads(text)
    except ValueError as fault:
        return "invalid", f"not JSON: {fault}"
    signal.alarm(JUDGE_SECONDS)
    try:
        fault = next(
            kind(schema, registry=Registry()).iter_errors(value), None
        )  # an empty registry fetches nothing
    except Exception as crash:  # such as a pattern that Python cannot compile
        return "unjudged", type(crash).__name__
    finally:
        signal.alarm(0)
    return (
        ("invalid", f"{fault.validator} at {fault.json_path}: {fault.message[:200]}")
        if fault
        else ("valid", "")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="use a seeded sample of so many schemas")
    parser.add_argument("--walks", type=int, default=3, help="outputs for each schema")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.json"))
    paths = random.Random(0).sample(paths, options.sample) if options.sample else paths
    tokenizer = Tokenizer.from_file(str(TOKENIZER))
    signal.signal(signal.SIGALRM, give_up)
    counts, refusals = Counter(), Counter()
    program = Path(os.environ.get("GLIM_BUILD", ROOT / "build")) / "tests/text/text_driver"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        ask(driver, open=str(TOKENIZER))
        for path in paths:
            schema, start = json.loads(path.read_bytes()), time.monotonic()
            reply = ask(driver, grammar={"schema": schema}, walks=options.walks)
            if time.monotonic() - start > 2:
                print(f"slow {path}: {time.monotonic() - start:.1f} s")
            if "error" in reply:
                is_refusal = not reply["error"].startswith("walk")
                counts["schemas refused" if is_refusal else "dead ends"] += 1
                keywords = re.findall(r"`(\$?\w+)`", reply["error"])
                refusals[keywords[0] if keywords else "no keyword"] += is_refusal
                print(f"{'refused' if is_refusal else 'DEAD END'} {path}: {reply['error']}")
                continue
            counts["schemas with a finished output"] += any(ids is not None for ids in reply["result"])
            for ids in reply["result"]:
                text = None if ids is None else tokenizer.decode(ids, skip_special_tokens=False)
                verdict, reason = ("unfinished", "") if text is None else judge(schema, text)
                counts[f"{verdict} outputs"] += 1
                if reason:
                    print(f"{verdict} {path}: {reason}")
    print(f"{len(paths)} schemas;", dict(counts))
    print(f"{counts['schemas refused'] / len(paths):.2%} refused, by keyword:", dict(refusals.most_common()))
    is_wrong = counts["invalid outputs"] or counts["dead ends"]
    return 1 if is_wrong or counts["schemas refused"] > MAX_REFUSED * len(paths) else 0


if __name__ == "__main__":
    sys.exit(main())
