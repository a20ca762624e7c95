"""The live page, a report and Ray's dashboard, in a real browser."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from levelfleet import BadInput, open_job
from levelfleet.core.links import dashboard_link
from levelfleet.store.home import Home
from tests.cluster.browser import chromium
from tests.cluster.helpers import ENDLESS, STEADY, TINY, dashboard_actors, once, until

NAME = "<script>alert(1)</script>"
MAZES = {"kind": "experts", "env": {"id": "procgen/maze", "levels": "0-2"}}


@pytest.fixture(scope="module")
def token(shared_cluster):
    return Home(shared_cluster.home).token()


@pytest.fixture(scope="module")
def browser(shared_cluster, token):
    with chromium() as browser:
        browser.log_in(shared_cluster.page, "a guess")
        browser.shows("That is not the token")
        browser.log_in(shared_cluster.page, token)
        browser.shows("Workers")
        yield browser


def fetch(url, token=None, method="GET"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with build_opener(ProxyHandler({})).open(
            Request(url, None, headers, method=method)
        ) as reply:
            return reply.status, reply.read()
    except HTTPError as error:
        return error.code, error.read()


def test_the_live_page_follows_a_job_and_its_report_opens(client, browser, tmp_path):
    browser.get(client.page)
    browser.get_log("browser")
    evaluated = {"milestones": [128], "evaluation": {"sample": 2}, "checkpoint_every": 60}
    job = client.submit(STEADY | {"name": NAME, "steps": "10M"} | evaluated)
    browser.shows(NAME, "running", "bottleneck:")  # with no reload
    assert browser.one("header a[target]").get_dom_attribute("href") == client.dashboard_link
    browser.one(f"a[href='/jobs/{job.id}']").click()
    browser.shows(
        NAME, "test (held out)", "Bottleneck:", once(job, lambda s: s.workers).workers[0].name
    )
    before = browser.one("polyline").get_attribute("points")
    until(lambda: browser.one("polyline").get_attribute("points") != before, pause=0.3)
    job.cancel()
    browser.shows("cancelled")
    assert browser.get_log("browser") == []

    job.download(tmp_path / "copy")
    browser.get(open_job(tmp_path / "copy").report(tmp_path / "report.html").as_uri())
    browser.shows(NAME, "cancelled", "test (held out)")
    assert browser.holds("[...document.images].filter(image => image.naturalWidth).length") == 4
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_a_click_on_a_level_plays_its_expert(client, browser):
    job = client.submit(MAZES | {"name": "=1+1", "algorithm": {"refine_steps": 0}})
    browser.get(f"{client.page}/jobs/{job.id}")
    browser.shows("=1+1", "3 of 3 solved")
    browser.holds("[...document.images].filter(image => image.naturalWidth == 64).length == 3")
    browser.one("button.tile.solved[data-level='2']").click()
    browser.holds("document.querySelector('video').currentTime > 0")
    assert browser.holds("document.querySelector('video').videoWidth") == 512
    browser.shows("Level 2: solved, return 10.00")


def test_a_failed_job_shows_its_cause_and_can_be_deleted(client, browser):
    job = client.submit(TINY | {"algorithm": TINY["algorithm"] | {"learning_rate": 1e30}})
    job.wait(check=False)
    browser.get(client.page)
    browser.shows("failed", "Recent faults", "training diverged")
    browser.get(f"{client.page}/jobs/{job.id}")
    assert "training diverged" in browser.one("[role=alert]").text
    assert next(each for each in client.jobs() if each.id == job.id).disk_bytes > 10_000
    job.delete()
    browser.shows("there is no job")
    assert not (client.home / "jobs" / job.id).exists()
    with pytest.raises(BadInput, match="there is no job"):
        job.status()


def test_ten_thousand_levels_make_a_small_page(client, token):
    job = client.submit(MAZES | {"env": {"id": "procgen/maze", "levels": {"count": 10_000}}})
    with pytest.raises(BadInput, match="cancel it first"):
        job.delete()
    job.cancel()
    for query in ("", "?page=20", "?page=-1&state=&colour=%3Cb%3E", f"?page={'9' * 5000}"):
        status, page = fetch(f"{client.page}/jobs/{job.id}{query}", token)
        assert status == 200 and page.count(b'class="tile ') == 500 and len(page) < 200_000
        assert b"<b>" not in page.partition(b"<nav>")[2].partition(b"</nav>")[0]
    assert fetch(f"{client.page}/jobs/{job.id}/levels/9999.mp4", token)[0] == 404
    job.delete()


def test_nothing_is_shown_without_the_token_and_nothing_can_be_changed(client, token):
    job = client.submit(TINY | {"name": "a secret"})
    for path in ("/", f"/jobs/{job.id}", f"/jobs/{job.id}/levels/0.png", "/nowhere"):
        for wrong in (None, "a guess", token[:-1]):
            status, page = fetch(client.page + path, wrong)
            assert status == 401 and b"a secret" not in page
    assert b"a secret" in fetch(client.page, token)[1]
    assert fetch(f"{client.page}/jobs/{job.id}", token, "DELETE")[0] == 405
    for path in (
        "/jobs/..%2Ftoken",
        "/jobs/../levels/0.png",
        f"/jobs/{job.id}/levels/9999999999.png",
    ):
        assert fetch(client.page + path, token)[0] == 404


@pytest.fixture(scope="module")
def dashboard_cookie(shared_cluster, browser, token):
    browser.log_in(shared_cluster.dashboard_link, token)
    return until(lambda: browser.get_cookie("ray-authentication-token"), pause=0.2)["value"]


def test_the_dashboards_cookie_goes_to_no_other_server(client, browser, token, dashboard_cookie):
    assert dashboard_cookie == token
    cookies = {}

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies[self.headers["Host"].partition(":")[0]] = self.headers["Cookie"] or ""
            self.send_error(404)

    own, other = (urlsplit(dashboard_link(client.dashboard, t)).hostname for t in (token, "other"))
    hosts = ("127.0.0.1", "levelfleet.localhost", other, own)
    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        for host in hosts:
            browser.get(f"http://{host}:{server.server_port}")
        server.shutdown()
    browser.get_log("browser")
    assert [host for host in hosts if token in cookies[host]] == [own]
    # The live page's cookie does go there, and opens nothing else.
    page_pass = cookies["127.0.0.1"].partition("=")[2]
    assert page_pass and fetch(f"{client.dashboard}/api/v0/actors", page_pass)[0] == 403

    browser.get(client.page)  # another site, from which a link carries no cookie
    browser.execute_script("const a = document.querySelector('a[target]'); location = a.href")
    browser.shows("Cluster status")
    assert not browser.all("input[type=password]")


@pytest.mark.usefixtures("dashboard_cookie")
def test_rays_dashboard_shows_each_workers_role_job_level_and_log(client, browser, token):
    spec = ENDLESS | {"kind": "experts", "env": ENDLESS["env"] | {"levels": [7]}}
    job = client.submit(spec | {"algorithm": TINY["algorithm"] | {"rollout": 4000}})
    learner, actor = once(job, lambda status: len(status.workers) == 2).workers
    browser.get(f"{client.dashboard_link}/#/actors")
    browser.shows("LevelfleetLearner", "LevelfleetActor", learner.name, actor.name)
    link = f"//tr[contains(., '{actor.name}')]//a[contains(@href, 'actors/')]"
    browser.get(browser.find_element("xpath", link).get_attribute("href"))
    browser.shows("(train): attempt 1")
    shown = dashboard_actors(client.dashboard, token)[actor.name]
    log = f"{client.dashboard}/api/v0/logs/file?actor_id={shown['actor_id']}&suffix=err&lines=1"
    assert f"job {job.id} level 7 (train)".encode() in fetch(log, token)[1]
    doing = f"{actor.name}: job {job.id} level 7 (train)".encode()
    until(lambda: doing in fetch(f"{client.dashboard}/nodes/{shown['node_id']}", token)[1], pause=1)


def test_a_notebook_shows_progress_while_it_waits(client):
    InteractiveShell.instance()
    try:
        with capture_output() as captured:
            client.submit(TINY | {"name": NAME}).wait()
    finally:
        InteractiveShell.clear_instance()
    first, *_, last = (output.data["text/html"] for output in captured.outputs)
    assert "succeeded" not in first and "384 of 384 steps" in last and "<script" not in last
