"""Times as commands and pages write them."""

import time
from datetime import timedelta


def duration(seconds: float) -> str:
    return str(timedelta(seconds=min(round(seconds), 10**12)))


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(when))
