"""The live page, a report and Ray's dashboard, in a real browser."""

import asyncio
import re
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from threading import Thread
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import aiohttp
import psutil
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from levelfleet import BadInput, open_job, run_serial
from levelfleet.cluster.addresses import steady_port
from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.core.links import dashboard_link
from levelfleet.core.records import Ending, Progress
from levelfleet.core.settings import Settings
from levelfleet.core.times import moment
from levelfleet.store.home import Home
from levelfleet.web.live.server import LivePage
from tests.cluster.browser import chromium
from tests.cluster.helpers import (
    ENDLESS,
    LEVELFLEET,
    STEADY,
    TINY,
    cluster_processes,
    command,
    dashboard_actors,
    once,
    survivors,
    until,
    write_spec,
)
from tests.fleet import EXPERTS, Cluster, node
from tests.jobs.test_tuning import SEARCH

NAME = "<script>alert(1)</script>"
MAZES = {"kind": "experts", "env": {"id": "procgen/maze", "levels": "0-2"}}
BLIND = """
import gymnasium as gym

class Blind(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), "uint8")
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, 0, True, False, {}
"""


@pytest.fixture(scope="module")
def token(shared_cluster):
    return Home(shared_cluster.home).token()


@pytest.fixture(scope="module")
def browser(shared_cluster, token):
    with chromium() as browser:
        browser.log_in(shared_cluster.page, "a guess")
        browser.shows("That is not the token")
        named = shlex.split(browser.one("code").text)
        assert named[0] == "levelfleet" and command(*named[1:]).stdout.strip() == token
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


def test_the_live_page_shows_trials_and_the_best(client, browser):
    job = client.submit(SEARCH | {"trials": 2, "checks": 2})
    browser.get(f"{client.page.rstrip('/')}/jobs/{job.id}")
    best = job.wait().best_trial
    browser.shows(f"The best is trial {best.number}", "2 of 2 trials", "learning_rate.start")
    browser.one(f"table.trials a[href='/jobs/{best.job}']").click()
    browser.shows(f"Part of job {job.id}", "validation")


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
    ended = f"cancelled {moment(job.status().finished_at)}"
    browser.shows(ended, f"levelfleet resume {job.id} --home '{client.home}'", "job cancelled")
    browser.shows("Took", "running mean of the last 100 episodes", "mean return", "nats")
    assert "Bottleneck" not in browser.one("main").text
    assert browser.get_log("browser") == []

    job.download(tmp_path / "copy")
    browser.get(open_job(tmp_path / "copy").report(tmp_path / "report.html").as_uri())
    browser.shows(NAME, ended, f"levelfleet resume {job.id}", "test (held out)")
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
    browser.one("dialog button").click()

    def drawers():
        return [p for p in survivors(cluster_processes(client.home)) if "drawing" in _command_of(p)]

    films = max(drawers(), key=lambda process: process.create_time())
    films.suspend()  # so that the next video is still being made when it is closed
    browser.one("button.tile[data-level='1']").click()
    browser.shows("Filming…")
    time.sleep(0.5)
    browser.one("dialog button").click()
    until(lambda: films not in drawers(), 10, "the end of the filming")
    assert len(drawers()) == 1


def _command_of(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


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


class PageAlone:
    """The page's server over a scheduler with no workers, in a thread that owns their store."""

    def __init__(self, home):
        self._loop = asyncio.new_event_loop()
        Thread(target=self._loop.run_forever, daemon=True).start()
        self.cluster, self.token = self.call(lambda: Cluster(home)), home.name
        self.address = f"127.0.0.1:{steady_port(bytes(home))[1]}"

    def call(self, function):
        async def calling():
            return await result if asyncio.iscoroutine(result := function()) else result

        return asyncio.run_coroutine_threadsafe(calling(), self._loop).result(30)

    def start(self):
        store, scheduler = self.cluster.lifecycle.store, self.cluster.scheduler
        self._page = LivePage(store, scheduler, self.token, "")
        self.call(lambda: self._page.start(self.address))

    def stop(self):
        self.call(self._page.close)


@pytest.fixture
def alone(tmp_path, browser):
    (page := PageAlone(tmp_path)).start()
    browser.log_in(f"http://{page.address}", page.token)
    browser.shows("No jobs yet")
    yield page
    browser.get("about:blank")
    page.stop()
    browser.get_log("browser")


def test_a_tab_ends_on_the_final_state_and_comes_back_to_life(alone, browser, tmp_path):
    cluster, two = alone.cluster, EXPERTS | {"env": {"id": "procgen/maze", "levels": "0-1"}}
    first, second = alone.call(lambda: cluster.run(two, node("a")))
    alone.call(lambda: cluster.lifecycle.report(first.attempt, Progress(9, 0, 1, [], 1)))
    alone.call(lambda: first.attempt.log("info", f"{NAME}\n<b>&amp;"))
    browser.get(f"http://{alone.address}/jobs/{cluster.job}")
    browser.shows("running", "0 of 2 solved", f"level 0: {NAME}\n<b>&amp;")
    assert not browser.all("button.tile") and "click" not in browser.one("#levels").text

    browser.holds("socket.readyState == WebSocket.OPEN")
    browser.execute_script("Object.defineProperty(document, 'hidden', {value: true})")  # no polls
    alone.call(lambda: cluster.scheduler.end(first, Ending("finished", solved=True)))
    alone.call(lambda: cluster.scheduler.end(second, Ending("stopped")))
    alone.stop()
    last = ("1 of 2 solved", "The cluster has stopped", f"levelfleet up --home {tmp_path}")
    browser.shows(*last, f"levelfleet run --resume {cluster.job} --home {tmp_path}")

    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<header></header><main>somebody else's</main>")

    usual = int(alone.address.partition(":")[2])
    with HTTPServer(("127.0.0.1", usual), Stranger) as stranger:
        assert steady_port(bytes(tmp_path))[1] > usual
        for _ in range(2):
            stranger.handle_request()
    browser.shows(*last)
    assert not browser.one("#offline").is_displayed()

    assert steady_port(bytes(tmp_path))[1] == usual
    alone.start()
    browser.holds("!document.getElementById('stopped') && !document.body.className")
    browser.holds("socket.readyState == WebSocket.OPEN")


def test_only_the_page_itself_may_wait_for_the_last_page(alone):
    url = f"ws://{alone.address}/"
    headers = {"Authorization": f"Bearer {alone.token}"}

    async def status_for(headers):
        async with aiohttp.ClientSession() as session:
            try:
                await session.ws_connect(url, headers=headers)
            except aiohttp.WSServerHandshakeError as refusal:
                return refusal.status
            return 101

    origins = [headers | {"Origin": f"http://{host}"} for host in (alone.address, "127.0.0.1:1")]
    assert [asyncio.run(status_for(each)) for each in ({}, *origins)] == [401, 101, 403]


def test_the_tiles_of_an_env_that_cannot_draw_take_no_click(alone, browser, tmp_path, monkeypatch):
    (code := tmp_path / "code/blind.py").parent.mkdir()
    code.write_text(BLIND)
    monkeypatch.chdir(code.parent)
    env = {"id": "gym/blind:Blind", "levels": "0-1"}
    spec = {"env": env, "algorithm": {"envs": 1, "rollout": 8, "minibatches": 1}, "steps": 8}
    job = run_serial(spec, tmp_path)
    browser.get(f"http://{alone.address}/jobs/{job.id}")
    browser.holds("document.querySelectorAll('div.tile').length == 2")
    assert "click" not in browser.one("#levels").text


@pytest.mark.slow
def test_the_page_of_a_run_outlives_it_and_a_signal_to_all_is_no_fault(browser, tmp_path):
    home = tmp_path / "a home"

    def start(spec):
        arguments = [*LEVELFLEET, "run", write_spec(tmp_path, spec), "--home", home]
        run = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        return run, until(Home(home).cluster).page

    run, page = start(ENDLESS)
    browser.log_in(page, Home(home).token())
    browser.shows("running", "bottleneck")
    for process in (run, *cluster_processes(home)[::-1]):  # as Slurm's scancel does
        with suppress(psutil.Error):
            process.send_signal(signal.SIGTERM)
    job_id = re.search(r"--resume (\w+)", run.communicate(timeout=60)[1])[1]
    browser.shows("The cluster has stopped", "queued")
    log = command("logs", job_id, "--home", home).stdout
    assert "stop" in log and "died" not in log and "trying again" not in log

    (lifecycle := Lifecycle(home, Settings())).cancel(job_id)
    lifecycle.store.close()
    run, again = start(TINY)
    said = run.communicate(timeout=120)[1]
    assert again == page
    browser.shows("The cluster has stopped", "succeeded", "384 of 384 steps")
    (report,) = (line for line in said.splitlines() if "levelfleet report" in line)
    assert command(*shlex.split(report, comments=True)[1:], cwd=tmp_path).returncode == 0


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
    for worker in (learner, actor):
        row = f"//tr[contains(., '{worker.name}')]/td[. = 'job {job.id} level 7 (train)']"
        until(lambda row=row: browser.find_elements("xpath", row), what=row, pause=1)
    link = f"//tr[contains(., '{actor.name}')]//a[contains(@href, 'actors/')]"
    browser.get(browser.find_element("xpath", link).get_attribute("href"))
    browser.shows("(train): attempt 1")
    shown = dashboard_actors(client.dashboard, token)[actor.name]
    log = f"{client.dashboard}/api/v0/logs/file?actor_id={shown['actor_id']}&suffix=err&lines=1"
    assert f"job {job.id} level 7 (train)".encode() in fetch(log, token)[1]


def test_a_notebook_shows_progress_while_it_waits(client):
    InteractiveShell.instance()
    try:
        with capture_output() as captured:
            client.submit(TINY | {"name": NAME}).wait()
    finally:
        InteractiveShell.clear_instance()
    first, *_, last = (output.data["text/html"] for output in captured.outputs)
    assert "succeeded" not in first and "384 of 384 steps" in last and "<script" not in last
