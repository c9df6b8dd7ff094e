"""An agent: the model calls a function, reads the result and gives a typed answer."""

import sys
from dataclasses import dataclass
from typing import Literal

from mlx_driver import load

CELSIUS = {"Lima": 23, "Oslo": 14, "Cairo": 31}


def temperature(city: Literal["Lima", "Oslo", "Cairo"]) -> str:
    """The temperature in a city now."""
    print(f"temperature({city})")
    return f"It is {CELSIUS[city]} degrees Celsius in {city}."


@dataclass
class Answer:
    celsius: int


with load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    run = model.run_tools(
        "What is the temperature in Oslo?",
        tools=[temperature],
        # A model this small has to be made to use its tool, and then to stop.
        tool_choice="required",
        parallel_tool_calls=False,
        max_steps=2,
        schema=Answer,
        temperature=0,
    )
    print(run.object)
