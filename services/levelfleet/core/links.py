"""The address at which a browser opens Ray's dashboard."""

import hashlib
import hmac


def dashboard_link(url: str, token: str) -> str:
    """Gives a dashboard on loopback a host name of its own.

    Ray keeps the token in a cookie, which a browser sends to every port of the same host. Browsers
    take any name under .localhost for loopback, and without the token nobody can guess this one.
    """
    name = hmac.new(token.encode(), b"dashboard", hashlib.sha256).hexdigest()[:12]
    return url.replace("//127.0.0.1:", f"//levelfleet-{name}.localhost:", 1)
