"""The live page's web server. It only reads, and only for those who have the token."""

import asyncio
import hashlib
import hmac
import logging
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.core.errors import BadInput
from levelfleet.core.levels import MAX_LEVEL
from levelfleet.core.links import dashboard_link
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

_log = logging.getLogger(__name__)


class LivePage:
    def __init__(self, store: Store, scheduler: Scheduler, token: str, dashboard: str) -> None:
        self._store, self._scheduler = store, scheduler
        self._token, self._dashboard = token, dashboard_link(dashboard, token)
        # Browsers send cookies to every port of a host, so this one opens nothing but the page.
        self._pass = hmac.new(token.encode(), b"live page", hashlib.sha256).hexdigest()
        self._cookie = f"levelfleet-{hashlib.sha256(self._pass.encode()).hexdigest()[:8]}"
        self._frames, self._films = Renderer(), Renderer()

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
        await (runner := web.AppRunner(app, access_log=None)).setup()
        host, _, port = address.rpartition(":")
        try:
            await web.TCPSite(runner, host, int(port)).start()
        except OSError as error:  # jobs matter more than the page
            _log.warning("cannot serve the live page on %s: %s", address, error.strerror)

    def close(self) -> None:
        self._frames.close()
        self._films.close()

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
        page = render("login.html", is_wrong=is_wrong, dashboard=None)
        return web.Response(status=401, text=page, content_type="text/html")

    async def _asset(self, request: web.Request) -> web.Response:
        name = request.match_info["asset"]
        return web.Response(text=render(name), content_type=_ASSETS[name])

    async def _page(self, request: web.Request) -> web.Response:
        """That of a job, or else the overview."""
        began, status = time.thread_time(), 200
        try:
            if job_id := request.match_info.get("job"):
                template = "job.html"
                values = contents.job(self._store, self._scheduler, job_id, request.query)
            else:
                template = "overview.html"
                values = contents.overview(self._store, self._scheduler, request.query)
        except BadInput as error:
            template, values, status = "missing.html", {"message": str(error)}, 404
        page = render(template, dashboard=self._dashboard, **values)
        seconds = max((time.thread_time() - began) / _CPU_SHARE, _LEAST_REFRESH_SECONDS)
        headers = {"Levelfleet-Refresh": f"{seconds:.1f}"}
        return web.Response(status=status, text=page, content_type="text/html", headers=headers)

    async def _level(self, request: web.Request) -> web.Response:
        level, is_frame = int(request.match_info["level"]), request.match_info["format"] == "png"
        try:
            folder = self._store.job(request.match_info["job"]).folder
            if level > MAX_LEVEL:
                raise BadInput(f"there is no level {level}")
            renderer, order = (self._frames, "frame") if is_frame else (self._films, "film")
            body = await asyncio.shield(renderer.make(order, folder, level))
        except BadInput as error:
            return web.Response(status=404, text=str(error))
        headers = {"Cache-Control": "private, max-age=86400, immutable"} if is_frame else {}
        kind = "image/png" if is_frame else "video/mp4"
        return web.Response(body=body, content_type=kind, headers=headers)


def _same(given: str | None, wanted: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), wanted.encode())
