"""An environment with one tool, and a reward for the state that the agent leaves it in."""

from typing import Any

from rl_rewards import Sample


class Thermostat:
    """TRL makes one for each rollout, and offers its public methods as tools."""

    state_attributes = ("degrees",)  # These reach the log, so that a run can be scored again.

    # A very small model calls a tool only if it is shown how. If shown a result too, it copies that instead.
    example = (
        {"role": "user", "content": "Set the thermostat to 12 degrees. It is at 30 degrees now."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [
                {"type": "function", "function": {"name": "set_temperature", "arguments": {"degrees": 12}}}
            ],
        },
    )

    def reset(self, start: int, **row: Any) -> str:
        self.degrees = start
        return f" It is at {start} degrees now."  # TRL adds this to the prompt.

    def set_temperature(self, degrees: int) -> str:
        """Set the thermostat.

        Args:
            degrees: The new temperature.
        """
        self.degrees = int(degrees)
        return f"It is now at {self.degrees} degrees."


def reached_target(sample: Sample) -> bool:
    """Pay for what the agent did. What it says that it did earns nothing."""
    return sample.environment.degrees == sample.reference
