"""The API process's settings, as the command line gives them."""

from typing import Any, Literal

from msgspec import Struct, field

from paceline.engine.config import EngineConfig

MIB = 1 << 20
DEFAULT_MAX_IMAGES = 999


class Limits(Struct, kw_only=True, frozen=True):
    """Past one of these a request is refused, or the engine is given up on."""

    max_body_bytes: int = 128 * MIB
    max_body_depth: int = 256
    max_prompt_chars: int = 8 * MIB
    max_choices: int = 4096
    """`n` times the number of prompts."""
    max_stop_strings: int = 256
    max_stop_chars: int = 4096
    max_tools: int = 1024
    max_schema_bytes: int = MIB
    max_schema_depth: int = 64
    max_image_bytes: int = 64 * MIB
    max_image_pixels: int = 180_000_000
    image_fetch_timeout: float = 30.0
    grammar_timeout: float = 10.0
    render_timeout: float = 30.0
    max_waiting_requests: int = 16384
    """Sequences in hand beyond the engine's `max_num_seqs`."""
    stall_warning: float = 60.0
    """Seconds without a step, while there is work, before the engine's stack is logged."""
    stall_timeout: float = 300.0
    shutdown_timeout: float = 30.0


class ServerSettings(Struct, kw_only=True, frozen=True):
    engine: EngineConfig
    limits: Limits = field(default_factory=Limits)

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: list[str] = []
    served_model_names: list[str] = []
    """The first is reported and the rest are aliases. Empty: the model as it was given."""
    allowed_origins: list[str] = []
    """Web origins whose pages may call the API (CORS)."""
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    sse_keep_alive_interval: float = 15.0
    """Seconds of silence before a stream gets a keep-alive; 0 for none."""
    log_stats_interval: float = 10.0
    """0 turns the periodic log line off."""
    access_log: bool = True

    skip_tokenizer_init: bool = False
    generation_config: str = "auto"
    """Where sampling defaults come from: `auto` (the checkpoint), `vllm` (nowhere) or a folder."""
    override_generation_config: dict[str, Any] = {}

    chat_template: str | None = None
    """A file, or the template's text."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    default_chat_template_kwargs: dict[str, Any] = {}
    trust_request_chat_template: bool = False
    allow_special_tokens_in_messages: bool = False
    """Lets markers typed in user and tool text become special tokens."""
    tool_call_parser: str | None = None
    """None: chosen from the model. Likewise `reasoning_parser`."""
    reasoning_parser: str | None = None
    reasoning_effort_map: dict[str, str] = {}

    limit_mm_per_prompt: dict[str, int | dict[str, int]] = {}
    """By kind of media: a count, or an object with one."""
    allowed_local_media_path: str | None = None
    allowed_media_domains: list[str] = []
    """The only hosts that images are fetched from. Empty: any."""
    allowed_media_networks: list[str] = []
    """Addresses that images may be fetched from although they are not public."""

    @property
    def max_images(self) -> int:
        limit = self.limit_mm_per_prompt.get("image", {})
        return limit if isinstance(limit, int) else limit.get("count", DEFAULT_MAX_IMAGES)

    @property
    def model_names(self) -> list[str]:
        return self.served_model_names or [self.engine.model]
