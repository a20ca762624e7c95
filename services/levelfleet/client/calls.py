"""Asks about a home's jobs, with or without a cluster. It loads only the half that it needs."""

from collections.abc import Callable
from typing import Any

import levelfleet
from levelfleet.store.home import Home, PathLike


def calls_to(home: PathLike | None, address: str | None) -> Callable[[str, Any], Any]:
    if address:
        return levelfleet.Client(address, home=home)._connection.call
    if not (folder := Home(home)).cluster():
        from levelfleet.client.in_home import InHome

        return InHome(folder).call
    from levelfleet.client.connection import Connection
    from levelfleet.transport.rpc import Credentials

    def locate() -> str | None:
        return info.address if (info := folder.cluster()) else None

    return Connection(locate, Credentials.from_environment(folder.token()), trusted=True).call
