"""One server that most of these tests share, so that each also shows that the others left it sound."""

import pytest

from support import TINY


@pytest.fixture(scope="session")
def server(glim):
    flags = ["--served-model-name", "tiny", "alias", "--max-model-len", "32K", "--max-num-seqs", 16]
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    with glim.serve(TINY / "tiny-flash", *flags, *exact, "--num-gpu-blocks-override", 1024) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    openai = pytest.importorskip("openai")
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http
    ) as opened:
        yield opened
