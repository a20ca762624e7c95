"""Levelfleet: a distributed actor-learner service for Procgen and Atari."""

import lazy_loader

from levelfleet.core.errors import explain_missing_libraries

# The names in __init__.pyi are imported on first use, so commands start without torch or gRPC.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = explain_missing_libraries()(_load)
