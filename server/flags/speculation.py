"""Turns `--speculative-config` and its shorthands into the engine's `Speculation`."""

from fnmatch import fnmatchcase
from typing import Any

import msgspec

from paceline.engine.config import Speculation
from paceline.kernels.limits import MAX_NODES
from paceline.server.flags.flag import UsageError, suggestion

_SHORTHANDS = {"draft": "model", "spec_method": "method", "spec_tokens": "num_speculative_tokens"}
_METHODS = {"ngram_gpu": "ngram", "suffix": "ngram", "*_mtp": "mtp", "dflash2": "dflash"}
_STORED_FORMATS = ("compressed-tensors", "modelopt", "modelopt_fp4", "awq")
_RANGES = {
    "num_speculative_tokens": (1, MAX_NODES - 1),
    "tree_nodes": (0, MAX_NODES),
    "prompt_lookup_min": (1, 1024),
    "prompt_lookup_max": (1, 1024),
    "synthetic_acceptance_length": (1, MAX_NODES),
}
_IGNORED = """
    attention_backend code_revision disable_by_batch_size disable_padded_drafter_batch draft_lm_head_quantization
    draft_load_config draft_sample_method draft_temperature_scale draft_tensor_parallel_size dspark_draft_topk
    enable_adaptive_verification enforce_eager index_share_for_mtp_iteration kv_cache_dtype max_model_len moe_backend
    num_speculative_tokens_per_batch_size parallel_drafting suffix_decoding_* use_local_argmax_reduction
    draft_decode_context_parallel_size draft_enable_eplb prefill_context_kv_only prefill_skip_draft_verification
""".split()  # noqa: SIM905
_REFUSED = {
    "fly_*": "it accepts tokens that the model would not have written. Leave it out",
    "synthetic_acceptance_rates": "use synthetic_acceptance_length",
    "subfolder": "download the drafter, and give that folder as model",
}


def read_speculation(values: dict[str, Any], notices: list[str]) -> Speculation | None:
    config = {key.replace("-", "_"): value for key, value in values.get("speculative_config", {}).items()}
    config = {key: value for key, value in config.items() if value is not None}
    for flag, key in _SHORTHANDS.items():
        if flag in values and config.setdefault(key, values[flag]) != values[flag]:
            raise _error(f"{key} is {config[key]}, but --{flag.replace('_', '-')} says {values[flag]}.")
    if not values.get("speculation", True):
        if config:
            notices.append("--no-speculation overrides the other speculation flags")
        return None

    _check_lossless(config, dummy=values.get("load_format") == "dummy", notices=notices)
    if config.get("quantization") in _STORED_FORMATS:
        notices.append(f"--speculative-config: quantization {config.pop('quantization')} is read from the drafter")
    own = {key: value for key, value in config.items() if _is_own(key, notices)}
    try:
        speculation = msgspec.convert(own, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise _error(str(error).replace("$.", "")) from error
    for key, (low, high) in _RANGES.items():
        if key in own and not low <= getattr(speculation, key) <= high:
            raise _error(f"{key} must be from {low} to {high}, not {own[key]}.")
    return _with_lookup_range(_with_own_method(speculation), given=set(own))


def _check_lossless(config: dict[str, Any], *, dummy: bool, notices: list[str]) -> None:
    rule = config.pop("rejection_sample_method", None)
    if rule == "synthetic" or "synthetic_acceptance_length" in config:
        if not dummy:
            raise _error("synthetic acceptance corrupts replies, so it needs --load-format dummy.")
        if "synthetic_acceptance_length" not in config:
            raise _error("synthetic acceptance needs synthetic_acceptance_length.")
    elif rule in ("standard", "block", "strict", "probabilistic"):
        notices.append("--speculative-config: rejection_sample_method has no effect: verification is always lossless")
    elif rule is not None:
        raise _error(f"rejection_sample_method {rule} is not supported: verification is lossless. Leave it out.")


def _is_own(key: str, notices: list[str]) -> bool:
    if key in Speculation.__struct_fields__:
        return True
    for pattern, advice in _REFUSED.items():
        if fnmatchcase(key, pattern):
            raise _error(f"{key} is not supported: {advice}.")
    if not any(fnmatchcase(key, pattern) for pattern in _IGNORED):
        raise _error(f"{key} is not a key.{suggestion(key, Speculation.__struct_fields__)}")
    notices.append(f"--speculative-config: {key} has no effect: it only tunes vLLM")
    return False


def _with_own_method(speculation: Speculation) -> Speculation:
    if speculation.model in ("ngram", "[ngram]"):  # vLLM's older way to ask for lookup
        return msgspec.structs.replace(speculation, method="ngram", model=None)
    if speculation.method is None:
        return speculation
    method = speculation.method.lower()
    own = next((name for pattern, name in _METHODS.items() if fnmatchcase(method, pattern)), method)
    return msgspec.structs.replace(speculation, method=own)


def _with_lookup_range(speculation: Speculation, given: set[str]) -> Speculation:
    """A default end of the range yields to the end that the user gave."""
    low, high = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    if low <= high:
        return speculation
    if {"prompt_lookup_min", "prompt_lookup_max"} <= given:
        raise _error(f"prompt_lookup_min ({low}) is above prompt_lookup_max ({high}).")
    end = low if "prompt_lookup_min" in given else high
    return msgspec.structs.replace(speculation, prompt_lookup_min=end, prompt_lookup_max=end)


def _error(message: str) -> UsageError:
    return UsageError(f"--speculative-config: {message}")
