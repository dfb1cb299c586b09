"""Why a request failed, in terms that each API dialect can put into its own shape."""


class RequestError(Exception):
    """Ends one request. The message is short, names the cause and never echoes the body."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status


class BadImage(Exception):
    """Why an image cannot be used, as a clause."""


class ContextOverflow(RequestError):
    """Gateways and agents match on the opening words, and compact their history when they see them."""

    def __init__(self, prompt_tokens: int, max_model_len: int, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens. However, your prompt has "
            f"{prompt_tokens} tokens, which leaves no room for a reply. Please reduce the length of the {param}.",
            param,
        )
        self.prompt_tokens = prompt_tokens
        self.max_model_len = max_model_len
