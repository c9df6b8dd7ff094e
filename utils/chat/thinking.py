"""The variables with which templates switch thinking on and off."""

from mlx_driver.utils.chat.template import ChatTemplate, Variables
from mlx_driver.utils.protocol.requests import PromptRequest

_SWITCHES = ("enable_thinking", "thinking")


def switch(request: PromptRequest) -> bool | None:
    """Whether the request turns thinking on or off, under any of its names."""
    given = (request.options.template_args.get(name) for name in _SWITCHES)
    default = False if request.reasoning_effort == "none" else None
    return next((value for value in given if isinstance(value, bool)), default)


def thinking_variables(request: PromptRequest, template: ChatTemplate) -> Variables:
    """What says the request's wish in the words of this template."""
    variables: Variables = {}
    effort, wanted = request.reasoning_effort, switch(request)
    if wanted is not None:
        variables = dict.fromkeys(_SWITCHES, wanted)
    if wanted is False:
        if template.quotes("disabled"):
            variables["thinking_mode"] = "disabled"
        variables["thinking_budget"] = 0
    if effort == "none":
        # A template that names no such level would print it, to a model that never saw it.
        effort = next(filter(template.quotes, ("none", "no_think")), "low")
    variables |= request.options.template_args
    return variables if effort is None else variables | {"reasoning_effort": effort}
