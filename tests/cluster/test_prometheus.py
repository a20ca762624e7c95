"""A real Prometheus, with the compose profile's configuration and Grafana's queries."""

import json
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from levelfleet.cluster.addresses import LOOPBACK, free_ports
from levelfleet.store.home import Home
from tests.cluster.helpers import ROOT, STEADY, once, until
from tests.commands import succeeds

MONITORING = ROOT / "deploy/monitoring"


@pytest.fixture
def ask(client, tmp_path):
    text = (MONITORING / "prometheus.yml").read_text().replace("10s", "2s")
    text = text.replace("http://ray-head:8265", client.dashboard)
    text = text.replace("/secrets/token", json.dumps(str(Home(client.home).token_file)))
    (config := tmp_path / "prometheus.yml").write_text(text)
    address = f"{LOOPBACK}:{free_ports(LOOPBACK, 1)[0]}"
    flags = f"--config.file={config}", f"--web.listen-address={address}"
    server = subprocess.Popen(["prometheus", *flags, f"--storage.tsdb.path={tmp_path}/data"])

    def ask(query):
        url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=30) as response:
            return json.load(response)["data"]["result"]
        return []

    yield ask
    server.terminate()
    server.wait()


def test_every_panel_has_data_during_a_job(client, ask):
    mazes = {"kind": "experts", "env": {"id": "procgen/maze", "levels": [1]}}
    client.submit(mazes | {"algorithm": {"refine_steps": 0}}).wait()
    job = client.submit(STEADY | {"steps": "100M", "checkpoint_every": 60})
    once(job, lambda status: status.mean_return is not None)
    panels = json.loads((MONITORING / "panels/levelfleet.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) >= 7
    for query in queries:
        until(lambda query=query: ask(query), what=query, pause=0.5)
    assert until(lambda: ask('ray_levelfleet_steps_per_second{env="procgen/bigfish"} > 10'))
    assert until(lambda: ask('ray_levelfleet_levels_solved{env="procgen/maze"} >= 1'))
    ours = ask('{__name__=~"ray_levelfleet_.*"}')
    assert not any(job.id in str(series) or "level" in series["metric"] for series in ours)


def test_grafana_is_given_rays_panels_under_the_names_that_its_dashboard_embeds(tmp_path):
    succeeds("service", "panels", tmp_path)
    assert json.loads((tmp_path / "ray.json").read_text())["uid"] == "rayDefaultDashboard"
    sources = yaml.safe_load((MONITORING / "grafana/datasources/prometheus.yml").read_text())
    assert sources["datasources"][0]["name"] == "Prometheus"
