"""Hub ids, against a hub on loopback, and against huggingface_hub's view of the same cache."""

import contextlib
import fcntl
import hashlib
import json
import os
import pty
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import try_to_load_from_cache

from support import TINY, Glim
from support.checkpoints import Stored, read_checkpoint, write_checkpoint
from support.connections import wait_for_state
from support.gguf_models import GgufModel
from support.hub import COMMIT, MODEL, MockHub, digest_of

FILES = {path.name: path.read_bytes() for path in (TINY / "tiny-dsa").iterdir()}
SHARDS = sorted(name for name in FILES if name.endswith(".safetensors"))
INDEX = "model.safetensors.index.json"
NEEDED = FILES.keys() - {"expected.json"}
FP4_LOCAL = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "lm_head": {"quant_algo": "MXFP8"},
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "weight_scale_encoding": "csf_32x2_v1"},
    },
}
SMALL = ["--max-model-len", "64", "--max-num-seqs", "1"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with MockHub(FILES) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url + "/")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        yield running


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "hub" / "models--org--tiny"


@pytest.fixture
def load(glim):
    """Opens the model with `glim chat`, which ends at once since it has no input."""

    def run(*flags, fails_with=None):
        result = glim.run("chat", MODEL, "--device", glim.device, *SMALL, *flags)
        assert result.returncode == (1 if fails_with else 0), result.stderr
        assert (fails_with or "") in result.stderr
        return result.stderr

    return run


def snapshot(repo):
    return {path.name: path.read_bytes() for path in (repo / "snapshots" / COMMIT).iterdir()}


def partial_path(repo, name):
    (repo / "blobs").mkdir(parents=True, exist_ok=True)
    return repo / "blobs" / f"{digest_of(name, FILES[name])}.incomplete"


def assert_whole(repo):
    assert snapshot(repo) == {name: FILES[name] for name in NEEDED}
    assert not list(repo.glob("blobs/*.incomplete"))


def test_the_health_check_follows_a_download(glim, hub):
    may_send = threading.Event()
    hub.before_sending = lambda name: not name.endswith(".safetensors") or may_send.wait(300)
    with glim.serve(MODEL, *SMALL, ready=r"/health at 127\.0\.0\.1:(\d+)") as server:
        try:
            wait_for_state(server, lambda state: "downloading the checkpoint, " in state["error"]["message"])
        finally:
            may_send.set()
        server.wait_for_log("listening on")
        assert server.http.get("/health").status_code == 200


def test_a_hub_id_is_served_and_only_what_it_needs_is_fetched_once(glim, hub, repo, load):
    with glim.serve(MODEL, *SMALL) as server:
        reply = server.post("/v1/completions", model=MODEL, prompt="2+2=", temperature=0)
    assert (reply["model"], reply["choices"][0]["text"]) == (MODEL, "4")
    assert "\r" not in server.log
    load()
    assert sorted(name for name, _ in hub.downloads) == sorted(NEEDED)
    assert_whole(repo)


def test_huggingface_hub_reads_what_glim_fetched(hub, repo, load):
    library = pytest.importorskip("huggingface_hub")
    load()
    hub.downloads.clear()
    for name in NEEDED:
        for offline in [True, False]:
            path = library.hf_hub_download(
                MODEL, name, cache_dir=repo.parent, endpoint=hub.url, local_files_only=offline
            )
            assert path == str(repo / "snapshots" / COMMIT / name)
    report = library.scan_cache_dir(repo.parent)
    [[revision]] = [found.revisions for found in report.repos]
    assert (report.warnings, revision.refs, revision.nb_files, hub.downloads) == (
        [],
        {"main"},
        len(NEEDED),
        [],
    )


def test_glim_reads_what_huggingface_hub_fetched(hub, repo, load, monkeypatch):
    pytest.importorskip("huggingface_hub").snapshot_download(MODEL, cache_dir=repo.parent, endpoint=hub.url)
    hub.downloads.clear()
    load()
    assert hub.downloads == []
    hub.tokens.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    load()
    assert hub.tokens == []


def test_dummy_weights_fetch_none(hub, load, monkeypatch):
    load("--load-format", "dummy")
    assert {name for name, _ in hub.downloads} == NEEDED - {INDEX, *SHARDS}
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    load(fails_with="lacks model.safetensors")


def test_weights_are_not_fetched_for_a_model_that_glim_cannot_run(hub, load):
    hub.files["config.json"] = json.dumps(
        {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}
    ).encode()
    load(fails_with="GPT2LMHeadModel")
    assert not {name for name, _ in hub.downloads} & set(SHARDS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "exl3"}}, "EXL3 is not supported"),
        ({"architectures": ["GlmLoopForConditionalGeneration"]}, "GLM-5.4 (glm_loop) is not supported"),
        ({"model_type": "glm_loop"}, "GLM-5.4 (glm_loop) is not supported"),
        ({"quantization_config": FP4_LOCAL}, "csf_32x2_v1, as in NVIDIA's FP4-Local"),
    ],
)
def test_an_unsupported_upload_is_refused_by_name_from_its_config(hub, load, change, cause):
    hub.files["config.json"] = json.dumps(json.loads(FILES["config.json"]) | change).encode()
    load(fails_with=cause)
    assert not {name for name, _ in hub.downloads} & set(SHARDS)
    assert hub.header_reads == []


@pytest.mark.parametrize(
    ("suffix", "dtype", "cause"),
    [
        ("weight", "I64", "up_proj.weight is I64, but must be"),
        ("trellis", "I32", "EXL3 is not supported"),
        ("weight_scale.csf32_bases", "U8", "FP4-Local"),
    ],
)
def test_weights_are_not_fetched_if_their_headers_show_a_tensor_that_cannot_run(
    hub, load, tmp_path, monkeypatch, suffix, dtype, cause
):
    tensors = read_checkpoint(TINY / "tiny-dsa")
    tensors[f"model.layers.1.mlp.experts.3.up_proj.{suffix}"] = Stored(dtype, (256, 256))
    folder = write_checkpoint(tmp_path / "upload", json.loads(FILES["config.json"]), tensors)
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    assert "its weights were not downloaded" in load(fails_with=cause)
    assert not [name for name, _ in hub.downloads if name.endswith(".safetensors")]
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_download_goes_ahead_where_the_headers_cannot_be_checked(hub, repo, load, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    assert "cannot be checked before they are downloaded" in load()
    assert_whole(repo)


def test_ranks_start_after_a_download(hub, repo, load):
    load("-tp", 2)


def test_shards_are_fetched_in_parallel(hub, repo, load):
    meeting = threading.Barrier(len(SHARDS), timeout=20)
    hub.before_sending = lambda name: name in SHARDS and meeting.wait()
    load()
    assert not meeting.broken


def test_a_broken_connection_is_resumed_where_it_broke(hub, repo, load):
    hub.bytes_a_connection = 1 << 20
    load()
    assert [start for name, start in hub.downloads if name == SHARDS[0]] == [
        *range(0, len(FILES[SHARDS[0]]), 1 << 20)
    ]
    assert_whole(repo)


def test_a_killed_download_leaves_no_whole_looking_file_and_is_resumed(glim, hub, repo, load, monkeypatch):
    hub.bytes_a_connection, is_resuming, may_go_on = 1 << 20, threading.Event(), threading.Event()

    def stall(name):
        if (name, 1 << 20) in hub.downloads:
            name == SHARDS[0] and is_resuming.set()
            may_go_on.wait(60)

    hub.before_sending = stall
    with subprocess.Popen([*glim.command, "chat", MODEL], stdin=subprocess.DEVNULL) as process:
        assert is_resuming.wait(60)
        process.kill()
    may_go_on.set()
    assert not snapshot(repo).keys() & set(SHARDS)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        load("--revision", COMMIT, fails_with="lacks model-0000")

    hub.bytes_a_connection, hub.downloads = None, []
    load()
    assert [start for name, start in hub.downloads if name == SHARDS[0]] == [1 << 20]
    assert_whole(repo)


@pytest.mark.parametrize(
    ("held", "takes_ranges", "starts"),
    [
        (FILES[SHARDS[0]], True, []),
        (FILES[SHARDS[0]][:1000], False, [1000]),
        (b"wrong" * 200, True, [1000, 0]),
        (FILES[SHARDS[0]] + b"more", True, [0]),
    ],
    ids=["whole", "range ignored", "damaged", "too long"],
)
def test_what_an_earlier_run_left_is_used_only_if_it_is_right(hub, repo, load, held, takes_ranges, starts):
    partial_path(repo, SHARDS[0]).write_bytes(held)
    hub.takes_ranges = takes_ranges
    load()
    assert [start for name, start in hub.downloads if name == SHARDS[0]] == starts
    assert_whole(repo)


@pytest.mark.parametrize("name", ["tokenizer.json", SHARDS[1]])
@pytest.mark.parametrize(("tail", "words"), [(b"?", "does not match its digest"), (b"??", "more than the")])
def test_wrong_bytes_are_never_kept(hub, repo, load, name, tail, words):
    hub.corrupted[name] = FILES[name][:-1] + tail
    assert words in load(fails_with=f"{MODEL}: {name}: ")
    assert name not in snapshot(repo)
    assert not list(repo.glob(f"blobs/{digest_of(name, FILES[name])}*"))
    assert not (repo / "refs").exists()


def test_a_truncated_blob_is_fetched_again(hub, repo, load):
    load()
    os.truncate(repo / "snapshots" / COMMIT / SHARDS[0], 100)
    load()
    assert_whole(repo)


def test_a_busy_hub_is_asked_again_but_a_refusing_one_is_not(hub, repo, load):
    hub.statuses[SHARDS[0]] = [403]
    load(fails_with="gated, private or absent, and HF_TOKEN is not set")
    hub.statuses[SHARDS[0]] = [503, 429]
    load()
    assert_whole(repo)


def test_disk_space_is_checked_first(hub, load):
    hub.overrides[SHARDS[1]] = {"size": 1 << 44}
    load(fails_with="the download needs 17.6 TB, but the disk of")
    assert not {name for name, _ in hub.downloads} & set(SHARDS)


def test_a_disk_that_fills_up_leaves_no_whole_looking_file(glim, hub, repo, load):
    """A limit on the size of files fails a write as a full disk does."""
    limited = Glim(
        ["bash", "-c", 'trap "" XFSZ; ulimit -f 512; exec "$@"', "bash", *glim.command], glim.device
    )
    result = limited.run("chat", MODEL, "--device", glim.device, *SMALL)
    assert (result.returncode, "File too large" in result.stderr) == (1, True), result.stderr
    assert not snapshot(repo).keys() & set(SHARDS)
    load()
    assert_whole(repo)


def test_a_second_process_waits_for_the_lock_and_fetches_nothing_twice(hub, repo, load):
    digest = digest_of(SHARDS[0], FILES[SHARDS[0]])
    lock_path = repo.parent / ".locks" / repo.name / f"{digest}.lock"
    lock_path.parent.mkdir(parents=True)
    has_begun = threading.Event()
    hub.before_sending = lambda name: name == SHARDS[1] and has_begun.set()
    with ThreadPoolExecutor() as pool, lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        loading = pool.submit(load)
        assert has_begun.wait(60)
        (repo / "blobs" / digest).write_bytes(FILES[SHARDS[0]])
    loading.result()
    assert SHARDS[0] not in {name for name, _ in hub.downloads}
    assert_whole(repo)


# ---- Hosts whose locks do not exclude each other ----


def forget_locks(repo):
    """The next process then locks files of its own, as another host does on Lustre or GPFS."""
    for path in (repo.parent / ".locks" / repo.name).iterdir():
        path.unlink()


@pytest.mark.parametrize("first_gets_wrong_bytes", [False, True])
def test_two_hosts_that_both_hold_the_lock_publish_only_whole_files(hub, repo, load, first_gets_wrong_bytes):
    """The first host stalls in the middle of a file, and wakes once the second has published it."""
    name = SHARDS[0]
    has_stalled, may_go_on = threading.Event(), threading.Event()

    def stall_once(sent):
        if sent == name and (name, 1 << 20) in hub.downloads and not has_stalled.is_set():
            has_stalled.set()
            may_go_on.wait(120)

    hub.bytes_a_connection, hub.before_sending = 1 << 20, stall_once
    with ThreadPoolExecutor() as pool:
        first = pool.submit(load)
        try:
            assert has_stalled.wait(60)
            forget_locks(repo)
            load()
            if first_gets_wrong_bytes:
                hub.corrupted[name] = bytes(len(FILES[name]))
        finally:
            may_go_on.set()
        first.result()
    assert [start for sent, start in hub.downloads if sent == name].count(0) == 1, "the second host resumes"
    assert_whole(repo)


def test_two_hosts_that_start_a_file_together_publish_only_whole_files(hub, repo, load):
    has_begun, meeting = threading.Event(), threading.Barrier(2, timeout=60)

    def meet(name):
        if name == SHARDS[0] and hub.downloads.count((name, 0)) <= 2:
            has_begun.set()
            meeting.wait()

    hub.before_sending = meet
    with ThreadPoolExecutor() as pool:
        first = pool.submit(load)
        assert has_begun.wait(60)
        forget_locks(repo)
        load()
        first.result()
    assert not meeting.broken
    assert_whole(repo)


def test_what_is_verified_is_the_file_on_the_disk(hub, repo, load):
    name = SHARDS[0]

    def damage(sent):
        if (sent, 1 << 20) == (name, next(start for x, start in reversed(hub.downloads) if x == sent)):
            [path] = repo.glob(f"blobs/{digest_of(name, FILES[name])}*.incomplete")
            with path.open("r+b") as file:
                file.seek(900_000)
                file.write(b"damage")

    hub.bytes_a_connection, hub.before_sending = 1 << 20, damage
    load(fails_with="does not match its digest")
    assert name not in snapshot(repo)


# ---- Rate limits ----


def limit_rate(hub, part_of_path, headers_for):
    """Refuses the matching requests for two seconds from the first, and returns the list of those refused."""
    refused = []

    def rate_limit(path):
        if part_of_path not in path or (refused and time.time() >= refused[0] + 2):
            return None
        refused.append(time.time())
        return headers_for(2)

    hub.rate_limit = rate_limit
    return refused


@pytest.mark.parametrize(
    ("part_of_path", "headers_for"),
    [
        ("/revision/", lambda s: {"Retry-After": s}),
        ("/tree/", lambda s: {"RateLimit": f'"api";r=0;t={s}'}),
        ("/config.json", lambda s: {"Retry-After": formatdate(time.time() + s + 2, usegmt=True)}),
        (f"/content/{SHARDS[0]}", lambda s: {"ratelimit": f'"resolvers"; r=0; t={s}'}),
    ],
    ids=["seconds", "rate limit header", "date", "weights"],
)
def test_glim_waits_as_long_as_the_hub_asks_and_says_so(hub, repo, load, part_of_path, headers_for):
    refused = limit_rate(hub, part_of_path, headers_for)
    assert "the hub is limiting requests, so waiting" in load()
    assert len(refused) == 1
    assert_whole(repo)


def test_a_cached_model_does_not_wait_and_an_endless_wait_is_refused(hub, load):
    hub.rate_limit = lambda _: {"Retry-After": 86400}
    load(fails_with="the hub asks for a wait of 86400 s")
    hub.rate_limit = lambda _: None
    load()
    hub.rate_limit = lambda _: {"Retry-After": 300}
    assert "using the cached copy" in load()


# ---- Untrusted listings, tokens and revisions ----


@pytest.mark.parametrize("name", ["../../../../outside", "..", "{folder}/outside"])
def test_a_shard_cannot_be_named_outside_the_snapshot(hub, load, tmp_path, name):
    name = name.format(folder=tmp_path)
    hub.files |= {name: b"data", INDEX: json.dumps({"weight_map": {"tensor": name}}).encode()}
    load(fails_with="must map to the name of a file in that folder")
    assert not list(tmp_path.rglob("outside"))


def test_digests_commits_and_revisions_cannot_name_other_paths(hub, load, tmp_path):
    hub.overrides["config.json"] = {"oid": "../../../outside".ljust(40, "0")}
    load(fails_with="no valid digest for config.json")
    hub.revisions["main"] = "../../../outside".ljust(40, "0")
    load(fails_with="is not a commit's hash")
    load("--revision", "a/../../../outside", fails_with="not the name of a branch")
    assert not list(tmp_path.rglob("outside*"))


@pytest.mark.parametrize("place", ["variable", "file"])
def test_the_token_goes_to_the_hub_and_no_further(hub, load, monkeypatch, tmp_path, place):
    (tmp_path / "token").write_text("from-file\n")
    if place == "variable":
        monkeypatch.setenv("HF_TOKEN", "from-variable")
    with MockHub(FILES) as other:
        hub.large_files_url = hub.later_pages_url = other.url
        assert "from-" not in load()
    assert (set(hub.tokens), set(other.tokens)) == ({f"Bearer from-{place}"}, {None})
    assert sorted(name for name, _ in other.downloads) == SHARDS


def test_a_token_cannot_add_a_header(hub, load, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a\r\nX-Other: b")
    load(fails_with="control character")
    assert hub.tokens == []


def test_a_new_revision_shares_unchanged_files_and_each_works_offline(hub, repo, load, monkeypatch):
    load()
    newer = hub.revisions["refs/pr/1"] = hashlib.sha1(b"newer").hexdigest()
    hub.files["config.json"] += b"\n"
    hub.downloads.clear()
    load("--revision", "refs/pr/1")
    assert (hub.downloads, (repo / "refs/refs/pr/1").read_text()) == ([("config.json", 0)], newer)
    load("--revision", "v9", fails_with="status 404")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for revision, commit in [("main", COMMIT), ("refs/pr/1", newer), (newer, newer)]:
        assert f"is commit {commit}" in load("--revision", revision)
    load("--revision", "v9", fails_with="HF_HUB_OFFLINE is set")


def test_the_cache_serves_while_the_hub_is_down(hub, repo, load):
    hub.is_down = True
    load(fails_with="no folder has that name, and asking the hub failed")
    hub.is_down = False
    load()
    hub.is_down = True
    assert "warning: using the cached copy" in load()
    (repo / "snapshots" / COMMIT / SHARDS[1]).unlink()
    load(fails_with=f"lacks {SHARDS[1]}, and asking the hub failed")


def test_where_the_cache_is(hub, load, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, value, cache in [
        ("HOME", tmp_path, ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", tmp_path / "xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/home", "home/hub"),
        ("HF_HUB_CACHE", tmp_path / "cache", "cache"),
    ]:
        monkeypatch.setenv(name, str(value))
        assert f"in {tmp_path / cache}/models--org--tiny\n" in load("--load-format", "dummy")
    assert f"in {tmp_path}/flag/models--" in load(
        "--load-format", "dummy", "--download-dir", tmp_path / "flag"
    )


def test_a_folder_comes_before_an_id(hub, load, monkeypatch, tmp_path):
    (tmp_path / "org").mkdir()
    (tmp_path / MODEL).symlink_to(TINY / "tiny-dsa")
    monkeypatch.chdir(tmp_path)
    assert "--revision has no effect" in load("--revision", "main")
    assert hub.tokens == []


def test_a_terminal_gets_a_progress_bar(glim, hub):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([*glim.command, "chat", MODEL, *SMALL], stdin=subprocess.DEVNULL, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # reading a terminal fails once the program has ended
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    size = f"{sum(len(FILES[name]) for name in SHARDS) / 1e6:.1f} MB"
    assert f"\r[{'#' * 30}] 100%, {size} of {size}, " in shown.decode()


# ---- GGUF ----


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    """One model in a folder of parts, and others that must never be fetched."""
    folder = tmp_path_factory.mktemp("quants")
    made = GgufModel("tiny-dsa", lambda _: Type.Q8_0)
    made.write(folder / "tiny-UD-Q8_K_XL.gguf", r"(?!blk\.3\.)", split_max_tensors=30, small_first_shard=True)
    files = {f"UD-Q8_K_XL/{path.name}": path.read_bytes() for path in folder.iterdir()}
    files["mtp-tiny-Q8_0.gguf"] = made.write(folder / "mtp.gguf", r"blk\.3\.").read_bytes()
    return files | dict.fromkeys(["tiny-Q4_0.gguf", "tiny-UD-Q4_0.gguf", "mtp-tiny-Q2_K.gguf"], b"GGUF")


def chat(glim, quant, *flags):
    return glim.run("chat", MODEL + quant, "--device", glim.device, *SMALL, *flags)


def test_a_quantisation_is_chosen_by_the_end_of_its_name(glim, hub, quants, tmp_path, monkeypatch):
    hub.files = dict(quants)
    parts = sorted(name for name in quants if "/" in name)
    with glim.serve(f"{MODEL}:q8_k_xl", *SMALL) as server:
        assert server.post("/v1/completions", prompt="2+2=", temperature=0)["choices"][0]["text"] == "4"
    assert sorted(name for name, _ in hub.downloads) == parts
    theirs = try_to_load_from_cache(MODEL, parts[1], cache_dir=tmp_path / "hub")
    assert Path(theirs).read_bytes() == quants[parts[1]]

    assert chat(glim, ":UD-Q8_K_XL", "--speculative-config.method", "mtp").returncode == 0
    assert hub.downloads[len(parts) :] == [("mtp-tiny-Q8_0.gguf", 0)]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert chat(glim, ":Q8_K_XL").returncode == 0


@pytest.mark.parametrize(
    ("quant", "cause"),
    [
        ("", "several GGUF models fit"),
        (
            ":K_XL",
            "no GGUF model fits, so put the end of one of these names after a colon: tiny-UD-Q8_K_XL, ",
        ),
        (":Q4_0", "/tiny-Q4_0.gguf: "),
        (":UD-Q4_0", "/tiny-UD-Q4_0.gguf: "),
    ],
)
def test_a_bad_choice_of_quantisation_is_explained(glim, hub, quants, quant, cause):
    hub.files = dict(quants)
    assert cause in chat(glim, quant).stderr


def test_a_part_that_the_hub_lacks_is_named_before_the_long_download(glim, hub, quants):
    first, second, *_ = sorted(name for name in quants if "/" in name)
    hub.files = {name: data for name, data in quants.items() if name != second}
    assert f"has no file {second}" in chat(glim, ":Q8_K_XL").stderr
    assert hub.downloads == []


def test_a_gguf_type_that_cannot_run_is_refused_before_the_download(glim, hub, tmp_path):
    made = GgufModel("tiny-dsa", lambda name: Type.TQ2_0 if "blk.2.ffn_up_exps" in name else Type.Q8_0)
    hub.files = {"tiny-TQ2_0.gguf": made.write(tmp_path / "tiny.gguf").read_bytes()}
    assert "blk.2.ffn_up_exps.weight is TQ2_0" in chat(glim, "").stderr
    assert hub.downloads == []


def test_a_listed_name_cannot_lead_out_of_the_cache(glim, hub):
    hub.files = {"../../x-Q4_0.gguf": b"GGUF"}
    assert "outside the repository" in chat(glim, ":Q4_0").stderr
    assert hub.downloads == []


# ---- Planning ----


@pytest.mark.parametrize("quant", ["", ":Q8_K_XL"])
def test_a_plan_needs_no_download_and_equals_that_of_the_files(
    glim, hub, quants, repo, tmp_path, monkeypatch, quant
):
    hub.files = dict(quants if quant else FILES)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    before = glim.run("plan", MODEL + quant, "--host-memory", 8)
    assert "concurrency" in before.stdout, before.stderr
    assert sum(path.stat().st_size for path in repo.glob("blobs/*")) < 100_000
    assert list((tmp_path / "scratch").iterdir()) == []
    assert chat(glim, quant).returncode == 0
    n_downloads = len(hub.downloads)
    assert glim.run("plan", MODEL + quant, "--host-memory", 8).stdout == before.stdout
    assert len(hub.downloads) == n_downloads
