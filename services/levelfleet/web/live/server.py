"""The live page's web server. It only reads, and only for those who have the token."""

import asyncio
import hashlib
import hmac
import logging
import time
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.core.errors import BadInput
from levelfleet.core.layout import UNTRUSTED_NAME
from levelfleet.core.levels import MAX_LEVEL
from levelfleet.core.links import dashboard_link
from levelfleet.store.home import Home
from levelfleet.store.jobs import Store
from levelfleet.web.live import contents
from levelfleet.web.live.renderer import Renderer
from levelfleet.web.rendering import render

_ASSETS = {"page.css": "text/css", "page.js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; media-src blob:; base-uri 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# An open page takes at most this share of a core: one that is slow to make refreshes less often.
_CPU_SHARE = 0.01
_LEAST_REFRESH_SECONDS = 2.0
_FAREWELL_SECONDS = 2.0

_log = logging.getLogger(__name__)


class LivePage:
    def __init__(self, store: Store, scheduler: Scheduler, token: str, dashboard: str) -> None:
        self._store, self._scheduler = store, scheduler
        self._token, self._dashboard = token, dashboard_link(dashboard, token)
        # Browsers send cookies to every port of a host, so this one opens nothing but the page.
        self._pass = hmac.new(token.encode(), b"live page", hashlib.sha256).hexdigest()
        self._cookie = f"levelfleet-{hashlib.sha256(self._pass.encode()).hexdigest()[:8]}"
        self._frames, self._films = Renderer(), Renderer()
        self._home = Home(store.home)
        self._tabs: dict[web.WebSocketResponse, web.Request] = {}
        self._unseen: set[str] = set()
        """Jobs whose env cannot draw itself."""
        self._is_stopped = False

    async def start(self, address: str) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=2**16)
        app.add_routes([
            web.get("/", self._page),
            web.get(r"/{asset:page\.(css|js)}", self._asset),
            web.get("/jobs/{job}", self._page),
            web.get(r"/jobs/{job}/levels/{level:[0-9]{1,10}}.{format:png|mp4}", self._level),
            web.post("/", self._log_in),
            web.post("/jobs/{job}", self._log_in),
        ])  # fmt: skip
        # A handler is cancelled when its browser hangs up, which ends the making of a video.
        self._runner = runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        host, _, port = address.rpartition(":")
        try:
            await web.TCPSite(runner, host, int(port)).start()
        except OSError as error:  # jobs matter more than the page
            _log.warning("cannot serve the live page on %s: %s", address, error.strerror)

    async def close(self) -> None:
        """Open tabs get the page as it stands in the end."""
        self._is_stopped = True
        farewells = (self._send_last_page(*tab) for tab in self._tabs.items())
        with suppress(asyncio.TimeoutError):
            sending = asyncio.gather(*farewells, return_exceptions=True)
            await asyncio.wait_for(sending, _FAREWELL_SECONDS)
        await self._runner.cleanup()
        self._frames.close()
        self._films.close()

    async def _send_last_page(self, socket: web.WebSocketResponse, request: web.Request) -> None:
        await socket.send_str(self._render(request)[0])
        await socket.close()

    async def _hold(self, socket: web.WebSocketResponse, request: web.Request) -> None:
        """A tab keeps this open for the last page, which would come between two of its polls."""
        # Any site may open a WebSocket, and one on another port of this host has the cookie sent.
        if request.headers.get("Origin", "").partition("//")[2] not in ("", request.host):
            raise web.HTTPForbidden
        await socket.prepare(request)
        self._tabs[socket] = request
        try:
            async for _ in socket:
                pass
        finally:
            del self._tabs[socket]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_allowed = (
            "asset" in request.match_info
            or request.method == "POST"
            or _same(request.cookies.get(self._cookie), self._pass)
            or _same(request.headers.get("Authorization"), f"Bearer {self._token}")
        )
        response = await handler(request) if is_allowed else self._ask_for_token(is_wrong=False)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _log_in(self, request: web.Request) -> web.Response:
        try:
            given = str((await request.post()).get("token", "")).strip()
        except (ValueError, LookupError):
            given = ""
        if not _same(given, self._token):
            return self._ask_for_token(is_wrong=True)
        response = web.Response(status=303, headers={"Location": str(request.rel_url)})
        response.set_cookie(self._cookie, self._pass, httponly=True, samesite="Lax")
        return response

    def _ask_for_token(self, is_wrong: bool) -> web.Response:
        page = render("login.html", is_wrong=is_wrong, dashboard=None, home=self._home)
        return web.Response(status=401, text=page, content_type="text/html", headers=_refresh(0))

    async def _asset(self, request: web.Request) -> web.Response:
        name = request.match_info["asset"]
        return web.Response(text=render(name), content_type=_ASSETS[name])

    async def _page(self, request: web.Request) -> web.StreamResponse:
        if (socket := web.WebSocketResponse(max_msg_size=2**10)).can_prepare(request):
            await self._hold(socket, request)
            return socket
        began = time.thread_time()
        page, status = self._render(request)
        headers = _refresh(time.thread_time() - began)
        return web.Response(status=status, text=page, content_type="text/html", headers=headers)

    def _render(self, request: web.Request) -> tuple[str, int]:
        """The page of a job, or else the overview, with its HTTP status."""
        status = 200
        try:
            if job_id := request.match_info.get("job"):
                template, can_film = "job.html", not (self._is_stopped or job_id in self._unseen)
                values = contents.job(self._store, self._scheduler, job_id, request.query, can_film)
            else:
                template = "overview.html"
                values = contents.overview(self._store, self._scheduler, request.query)
        except BadInput as error:
            template, values, status = "missing.html", {"message": str(error)}, 404
        values |= {"home": self._home, "is_stopped": self._is_stopped, "job_id": job_id}
        dashboard = None if self._is_stopped else self._dashboard
        return render(template, dashboard=dashboard, **values), status

    async def _level(self, request: web.Request) -> web.Response:
        level, is_frame = int(request.match_info["level"]), request.match_info["format"] == "png"
        try:
            folder = self._store.job(request.match_info["job"]).folder
            if level > MAX_LEVEL:
                raise BadInput(f"there is no level {level}")
            if is_frame:  # it takes far less time than a new process would
                body = await asyncio.shield(self._frames.make("frame", folder, level))
            else:
                body = await self._films.make("film", folder, level)
        except BadInput as error:
            return web.Response(status=404, text=str(error))
        if not body:
            if not (folder / UNTRUSTED_NAME).exists():  # or else it may draw once it is trusted
                self._unseen.add(folder.name)
            return web.Response(status=204)
        headers = {"Cache-Control": "private, max-age=86400, immutable"} if is_frame else {}
        kind = "image/png" if is_frame else "video/mp4"
        return web.Response(body=body, content_type=kind, headers=headers)


def _refresh(cpu_seconds: float) -> dict[str, str]:
    return {"Levelfleet-Refresh": f"{max(cpu_seconds / _CPU_SHARE, _LEAST_REFRESH_SECONDS):.1f}"}


def _same(given: str | None, wanted: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), wanted.encode())
