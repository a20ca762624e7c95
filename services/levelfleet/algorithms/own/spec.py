"""The options of a user's agent that is no subclass of a named one."""

from typing import Any

from levelfleet.spec import registry
from levelfleet.spec.agents import BaseAgentSpec, MinibatchSpec, agent_section


def _default_presets(section: type[BaseAgentSpec]) -> dict[str, dict[str, Any]]:
    return {
        case: {option: value for option, value in preset.items() if option in section.model_fields}
        for case, preset in agent_section(registry.DEFAULT_AGENT).presets.items()
    }


class OwnAgentSpec(MinibatchSpec):
    """A subclass of `Agent`."""

    presets = _default_presets(MinibatchSpec)


class OwnBaseAgentSpec(BaseAgentSpec):
    """A subclass of `BaseAgent`."""

    presets = _default_presets(BaseAgentSpec)
