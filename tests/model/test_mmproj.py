"""Images for GGUF models, whose vision encoder is in an mmproj file."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support import TINY
from support.checkpoints import read_checkpoint
from support.expected import all_cases, text_cases
from support.float_models import SMALL, as_floats, assert_answers, exact_flags
from support.gguf_models import GgufModel
from support.gguf_variants import write_mmproj
from support.hub import MODEL, MockHub

FLASH = TINY / "tiny-flash"
IMAGE_CASES = [case for name, case in all_cases("tiny-flash").items() if name not in text_cases("tiny-flash")]
VISION = {name: as_floats(t) for name, t in read_checkpoint(FLASH).items() if ".visual." in name}


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return GgufModel("tiny-flash").write(tmp_path_factory.mktemp("text") / "tiny-F32.gguf")


@pytest.fixture
def model(tmp_path, text_model):
    """In a folder of its own, as on the hub."""
    (tmp_path / "F32").mkdir()
    (tmp_path / "F32" / text_model.name).symlink_to(text_model)
    return tmp_path / "F32" / text_model.name


def ask(server, case):
    return server.post("/v1/chat/completions", **case["request"], temperature=0, return_token_ids=True)


def test_images_give_the_answers_of_transformers(glim, tmp_path, model):
    write_mmproj(tmp_path / "mmproj-BF16.gguf", FLASH, VISION)
    # Neither a coarser file nor another model's, though it is nearer, must be taken.
    write_mmproj(tmp_path / "mmproj-Q8_0.gguf", FLASH, {n: 0 * x for n, x in VISION.items()}, kind=Type.Q8_0)
    write_mmproj(model.with_name("mmproj-other-F16.gguf"), FLASH, {}, projector="gemma3")
    with glim.serve(model, *exact_flags(glim)) as server:
        for case in IMAGE_CASES:
            reply = ask(server, case)
            assert reply["prompt_token_ids"] == case["prompt_ids"], case["name"]
            assert reply["choices"][0]["token_ids"] == case["output_ids"], case["name"]
    assert IMAGE_CASES
    assert "mmproj-BF16.gguf" in server.log


@pytest.mark.heavy
def test_the_encoder_computes_what_it_does_from_safetensors(glim, model):
    """A wrong frame order or clamp can leave the answers right, but not the probabilities of unlikely tokens."""
    write_mmproj(model.with_name("mmproj-F16.gguf"), FLASH, VISION, projector="glm5next", kind=Type.F32)
    request = IMAGE_CASES[0]["request"] | {"max_tokens": 4, "logprobs": True, "top_logprobs": 10}
    scores = []
    for path in (FLASH, model):
        with glim.serve(path, *exact_flags(glim)) as server:
            content = server.post("/v1/chat/completions", **request, temperature=0)["choices"][0]["logprobs"][
                "content"
            ]
        scores.append([top["logprob"] for token in content for top in token["top_logprobs"]])
    assert np.abs(np.subtract(*scores)).mean() < (0.001 if glim.device == "cpu" else 0.15)


def test_an_unusable_file_leaves_a_text_model_and_a_warning(glim, model):
    write_mmproj(model.with_name("mmproj-F16.gguf"), FLASH, {}, projector="gemma3")
    with glim.serve(model, *SMALL) as server:
        assert_answers(server, "tiny-flash", ["chat-sum"])
    assert "images will be refused, since no mmproj file can be used" in server.log
    assert '"gemma3"' in server.log


def test_a_hub_model_fetches_one_file_unless_images_are_not_wanted(glim, tmp_path, text_model, monkeypatch):
    files = {
        "tiny-F32.gguf": text_model.read_bytes(),
        "mmproj-BF16.gguf": write_mmproj(tmp_path / "mmproj.gguf", FLASH, VISION).read_bytes(),
        "mmproj-F32.gguf": b"GGUF",
    }
    with MockHub(files) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        flags = [*SMALL, "--download-dir", tmp_path / "hub"]
        with glim.serve(MODEL, *flags, "--language-model-only"):
            assert hub.downloads == [("tiny-F32.gguf", 0)]
        with glim.serve(MODEL, *flags) as server:
            assert ask(server, IMAGE_CASES[0])["choices"][0]["token_ids"] == IMAGE_CASES[0]["output_ids"]
        assert hub.downloads[1:] == [("mmproj-BF16.gguf", 0)]
