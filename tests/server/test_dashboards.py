"""Every query of vLLM's Grafana dashboards, asked of a real Prometheus that scrapes glim.

GLIM_VLLM_SOURCE names a checkout or an unpacked source package of vLLM, since its wheel has no dashboards.
"""

import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest

from support import TINY, Server
from support.connections import ROUTE
from support.layouts import free_port, wait_until

pytestmark = pytest.mark.extended

DASHBOARDS = [
    "prometheus_grafana/grafana.json",
    "dashboards/grafana/performance_statistics.json",
    "dashboards/grafana/query_statistics.json",
]
VARIABLES = {
    "model_name": "tiny",
    "Deployment_id": "tiny",
    "__rate_interval": "5m",
    "__interval": "5m",
    "__range": "5m",
}


def queries(panels):
    for panel in panels:
        for target in panel.get("targets", []):
            yield panel["title"], re.sub(r"\$(\w+)", lambda name: VARIABLES[name[1]], target["expr"])
        yield from queries(panel.get("panels", []))


def values(prometheus, query):
    reply = prometheus.http.get("/api/v1/query", params={"query": query})
    if reply.status_code == 503:  # It is still starting.
        return []
    return [float(series["value"][1]) for series in reply.json()["data"]["result"]]


def test_every_panel_has_data(glim, tmp_path):
    if "GLIM_VLLM_SOURCE" not in os.environ or not shutil.which("prometheus"):
        pytest.skip("this needs GLIM_VLLM_SOURCE and prometheus")
    folder = Path(os.environ["GLIM_VLLM_SOURCE"]) / "examples/observability"
    asked = [x for name in DASHBOARDS for x in queries(json.loads((folder / name).read_text())["panels"])]
    with glim.serve(TINY / "tiny-flash", "--served-model-name", "tiny", "--max-model-len", 256) as server:
        job = {
            "job_name": "glim",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = [
            "prometheus",
            f"--config.file={tmp_path}/prometheus.yml",
            f"--storage.tsdb.path={tmp_path}/data",
        ]
        # Older releases never log the port that they were given for port 0.
        command.append(f"--web.listen-address=127.0.0.1:{free_port()}")
        prometheus = Server(command, r"(?s)address=127\.0\.0\.1:(\d+).*ready to receive")
        try:
            # A rate needs a sample from before the requests, and one from after them.
            wait_until(lambda: values(prometheus, "vllm:generation_tokens_total") == [0], 120)
            for length in [10, 30, 100]:
                server.post(ROUTE, prompt=[1] * length, max_tokens=8, ignore_eos=True, n=2)
            wait_until(lambda: values(prometheus, "vllm:request_params_n_count") == [3], 120)
            found = {query: values(prometheus, query[1]) for query in asked}
        finally:
            prometheus.http.close()
            prometheus.stop()
    print(f"\n{len(asked)} queries of {len({title for title, _ in asked})} panels")
    assert [
        query for query, series in found.items() if not series or not all(map(math.isfinite, series))
    ] == []
    # Only the gauges are back at zero.
    assert {title for (title, _), series in found.items() if max(series) <= 0} == {
        "Scheduler State",
        "Cache Utilization",
    }
