"""A template's variables: the server's defaults, under `reasoning_effort`, under the request's own."""

from paceline.server.errors import RequestError
from paceline.server.prompts.options import ChatOptions, Json
from paceline.server.prompts.template import EFFORTS, Template
from paceline.server.settings import ServerSettings

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_SWITCHES = ("enable_thinking", "thinking")
"""Templates disagree on the name, so either one sets both."""


def template_variables(options: ChatOptions, settings: ServerSettings, template: Template) -> Json:
    own = options.chat_template_kwargs or {}
    if reserved := [name for name in _RESERVED if name in own]:
        message = f"chat_template_kwargs cannot set `{reserved[0]}`; it is a field of the request."
        raise RequestError(message, "chat_template_kwargs")
    variables: Json = {}
    for layer in (settings.default_chat_template_kwargs, {"reasoning_effort": options.reasoning_effort}, own):
        variables |= _with_switches({name: value for name, value in layer.items() if value is not None}, settings)
    if (effort := variables.pop("reasoning_effort", "none")) != "none":
        variables["reasoning_effort"] = template.nearest_effort(effort)
    return variables | {"add_generation_prompt": options.add_generation_prompt and not options.continue_final_message}


def _with_switches(layer: Json, settings: ServerSettings) -> Json:
    switches = [layer[name] for name in _SWITCHES if name in layer]
    if "reasoning_effort" in layer:
        efforts = {effort: effort for effort in ("none", *EFFORTS)} | settings.reasoning_effort_map
        if (effort := efforts.get(str(layer["reasoning_effort"]).lower())) is None:
            raise RequestError(f"reasoning_effort must be one of {', '.join(efforts)}.", "reasoning_effort")
        layer = layer | {"reasoning_effort": effort}
        switches.append(effort != "none")
    if not switches:
        return layer
    # Forms and environment variables send "false", which a template would take for true.
    enabled = {"true": True, "false": False, "1": True, "0": False}.get(str(switches[0]).lower())
    if enabled is None:
        raise RequestError("enable_thinking and thinking must be true or false.", "chat_template_kwargs")
    return layer | dict.fromkeys(_SWITCHES, enabled)
