"""The released models at full size, as sparse files under their real configs."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import shared_path
from support.checkpoints import write_checkpoint
from support.gguf_models import SyntheticFlash
from support.released import FLASH_LAYERS, listed_tensors, shortened_flash

SHARED_INDEXERS = {"indexer": [0, 1, *range(2, 78, 4), 78]}
FULL_INDEXERS = {"indexer": range(79)}

# For each: the listing of its tensors, the layers that the listing names, its shards, and its experts.
MODELS = {
    "GLM-5.3-Flash": ("GLM-5.3-Flash", FLASH_LAYERS, 62, 288),
    "GLM-5.3-Flash-BF16": ("GLM-5.3-Flash", FLASH_LAYERS, 62, 288),
    "GLM-5.3": ("GLM-5.2", SHARED_INDEXERS, 141, 256),
    "GLM-5-FP8": ("GLM-5.2", FULL_INDEXERS, 141, 256),
    "GLM-5.1-FP8": ("GLM-5.2", FULL_INDEXERS, 141, 256),
}
PUBLISHED_TOTALS = {"GLM-5.3-Flash": (76_108, 328_326_771_576), "GLM-5.3": (118_629, 755_617_140_416)}


@pytest.mark.heavy
@pytest.mark.parametrize("model", MODELS)
def test_every_tensor_is_accounted_for_and_the_need_is_stated(glim, tmp_path, model):
    listing, named_layers, n_shards, n_experts = MODELS[model]
    config = json.loads(shared_path(f"models/{model}/config.json").read_text())
    tensors = listed_tensors(listing, named_layers, n_experts, model.endswith("BF16"))
    if model in PUBLISHED_TOTALS:
        assert (len(tensors), sum(t.n_bytes for t in tensors.values())) == PUBLISHED_TOTALS[model]
    folder = write_checkpoint(tmp_path / model, config, tensors, n_shards)

    start = time.monotonic()
    # The cache asked for is beyond any machine, so that not even the largest begins to load.
    flags = ["--device", glim.device, "--port", 0, "--num-gpu-blocks-override", 100_000_000]
    result = glim.run("serve", folder, "--skip-tokenizer-init", *flags)
    seconds = time.monotonic() - start
    shutil.rmtree(folder)

    mtp_layer = f"layers.{config.get('text_config', config)['num_hidden_layers']}."
    n_mtp = sum(mtp_layer in name for name in tensors)
    used = {name: t for name, t in tensors.items() if mtp_layer not in name}
    accounts = re.search(
        r"(\d+) tensors in (\d+) files: (\d+) used .* (\d+) of MTP .* (\d+) of vision", result.stderr
    )
    assert accounts, result.stderr
    assert [int(x) for x in accounts.groups()] == [len(tensors), n_shards, len(used), n_mtp, 0]

    need = re.search(r"not enough memory: the model needs .*?\(([\d.]+) GB of weights", result.stderr)
    assert result.returncode != 0
    assert need, result.stderr
    widened = sum(t.n_bytes for name, t in used.items() if "kv_b_proj" in name and t.dtype == "F8_E4M3")
    assert float(need[1]) == pytest.approx((sum(t.n_bytes for t in used.values()) + widened) / 1e9, abs=0.1)
    print(f"{model}: {need[1]} GB of weights, after {seconds:.1f} s")


def read_through(path):
    piece = bytearray(8 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(piece):
            pass


def write_fp8(folder):
    return write_checkpoint(folder, *shortened_flash(9, 3), 16)


def write_gguf(folder):
    folder.mkdir()
    return SyntheticFlash(18, is_hollow=True).write(folder / "flash.gguf", split_max_size=3 << 30)


@pytest.mark.benchmark
@pytest.mark.parametrize("write", [write_fp8, write_gguf])
def test_start_up_from_the_page_cache_beside_its_goal(glim, tmp_path, write):
    if glim.device == "cpu":
        pytest.skip("it needs a GPU with 64 GB")
    folder = tmp_path / "flash"
    model = write(folder)
    n_gb = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
    assert n_gb > 40
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(read_through, folder.iterdir()))
    start = time.monotonic()
    with glim.serve(model, "--skip-tokenizer-init") as server:
        server.post("/v1/completions", prompt=[1, 2, 3], max_tokens=1)
        seconds = time.monotonic() - start
    shutil.rmtree(folder)
    goal = 5 + n_gb / 10
    print(
        f"{server.log}{n_gb:.1f} GB: the first token after {seconds:.1f} s, {seconds / goal:.2f} of the goal"
    )
