"""The Kubernetes examples' own arguments and variables, with loopback for the pods' network."""

import json
from contextlib import ExitStack

import pytest
import yaml

from support import ROOT, TINY
from support.layouts import Router

pytestmark = pytest.mark.heavy

POD_ADDRESS = "127.0.0.1"


def containers(example):
    objects = list(yaml.safe_load_all((ROOT / "packaging/kubernetes" / example).read_text()))
    pods = [x["spec"]["template"] for x in objects if x["kind"] == "Deployment"]
    services = [x for x in objects if x["kind"] == "Service"]
    return {
        service["metadata"]["name"]: pod["spec"]["containers"][0]
        for service in services
        for pod in pods
        if pod["metadata"]["labels"] == service["spec"]["selector"]
    }


def start(stack, glim, container, monkeypatch):
    for variable in container.get("env", []):
        monkeypatch.setenv(variable["name"], variable.get("value", POD_ADDRESS))
    args = [
        x.replace("/usr/share/glim", str(TINY)).replace("10.0.0.0/8", "127.0.0.0/8").replace("5600", "0")
        for x in container["args"]
    ]
    return stack.enter_context(glim.serve(*args, "--max-model-len", 256))


def test_one_server(glim, monkeypatch):
    with ExitStack() as stack:
        server = start(stack, glim, containers("one-server.yaml")["glim"], monkeypatch)
        assert server.post("/v1/completions", prompt="2+2=", temperature=0)["choices"][0]["text"] == "4"


def test_prefill_and_decode(glim, monkeypatch):
    behind = containers("prefill-decode.yaml")
    flags = dict(x.partition("=")[::2] for x in behind["glim"]["args"])
    with ExitStack() as stack:
        prefill, decode = (
            start(
                stack,
                glim,
                behind[flags.pop(role).removeprefix("http://").removesuffix(":8000")],
                monkeypatch,
            )
            for role in ("--prefill", "--decode")
        )
        others = [
            word for flag in flags.items() if flag[0] not in ("--host", "--port") for word in flag if word
        ]
        router = stack.enter_context(Router(prefill.url, decode.url, *others))
        assert router.post("/v1/completions", prompt="2+2=", temperature=0)["choices"][0]["text"] == "4"
        assert decode.metric("handovers_fetched_total") == 1


def test_only_decode_reaches_the_transfer_ports_and_only_the_router_reaches_http():
    objects = list(yaml.safe_load_all((ROOT / "packaging/kubernetes/prefill-decode.yaml").read_text()))
    allowed = {
        policy["spec"]["podSelector"]["matchLabels"]["app"]: {
            (source["podSelector"]["matchLabels"]["app"], port["port"], port.get("endPort"))
            for rule in policy["spec"]["ingress"]
            for source in rule["from"]
            for port in rule["ports"]
        }
        for policy in objects
        if policy["kind"] == "NetworkPolicy"
    }
    kv_port = json.loads(containers("prefill-decode.yaml")["glim-prefill"]["args"][-1])["kv_port"]
    assert allowed == {
        "glim-prefill": {("glim-router", 8000, None), ("glim-decode", kv_port, kv_port + 7)},
        "glim-decode": {("glim-router", 8000, None)},
    }


@pytest.mark.parametrize("example", ["one-server.yaml", "prefill-decode.yaml"])
def test_each_server_has_the_shared_and_locked_memory_that_nccl_and_rdma_need(example):
    for container in containers(example).values():
        if container["image"] == "glim":
            assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]
            assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
