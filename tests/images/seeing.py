"""Tiny checkpoints that take images, and transformers' own answer for a prompt with some."""

import functools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests import tiny
from tests.images.stand_ins import write_tokenizer
from tests.prompts.toys import CHATML

STYLES = ["gemma4", "gemma4_e2b", "qwen3_5"]
QWEN_PROCESSOR = {
    "size": {"longest_edge": 160 * 32 * 32, "shortest_edge": 4 * 32 * 32},
    "patch_size": 16,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.5, 0.3, 0.4],
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
GEMMA_MARKERS = {"<|image>": "boi_token_id", "<|image|>": "image_token_id", "<image|>": "eoi_token_id"}
QWEN_MARKERS = {
    "<|vision_start|>": "vision_start_token_id",
    "<|image_pad|>": "image_token_id",
    "<|vision_end|>": "vision_end_token_id",
}


@functools.cache
def checkpoint(style, soft_tokens=70):
    folder = shutil.copytree(tiny.checkpoint(style, wrapped=True), tiny.new_folder(), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if gemma := style.startswith("gemma4"):
        settings = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": soft_tokens}
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_PROCESSOR))
        (folder / "chat_template.jinja").write_text(CHATML)
    tensors = load_file(folder / "model.safetensors")
    # transformers would take a placeholder in the reply for more media, so none may win.
    tensors["model.language_model.embed_tokens.weight" if gemma else "lm_head.weight"][-3:] = 0
    if style == "gemma4_e2b":
        tensors = _with_clipped_linears(tensors, config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    markers = {text: config[key] for text, key in (GEMMA_MARKERS if gemma else QWEN_MARKERS).items()}
    write_tokenizer(folder, config["model_type"], markers)
    return folder


def _with_clipped_linears(tensors, config):
    """As in the towers of E2B and E4B, which also standardize nothing."""
    config["vision_config"] |= {"use_clipped_linears": True, "standardize": False}
    tensors = {name: tensor for name, tensor in tensors.items() if ".std_" not in name}
    for module in [name.removesuffix(".linear.weight") for name in tensors if name.endswith(".linear.weight")]:
        bounds = {"input_min": -1.5, "input_max": 2.0, "output_min": -2.0, "output_max": 1.5}
        tensors |= {f"{module}.{name}": torch.tensor(bound).bfloat16() for name, bound in bounds.items()}
    return tensors


class Reference:
    """Stands in for a text model, for prompts that hold the placeholders of `pictures`."""

    def __init__(self, folder, pictures, model=None):
        self._model = model or _model(folder)
        self.device = self._model.device
        gemma = self._model.config.model_type == "gemma4"
        processor = (Gemma4ImageProcessorPil if gemma else Qwen2VLImageProcessorPil).from_pretrained(folder)
        self._inputs = processor(pictures, return_tensors="pt").to(self.device) if pictures else {}
        self._inputs.pop("num_soft_tokens_per_image", None)

    def __call__(self, ids, use_cache):
        kinds = {"mm_token_type_ids": (ids == self._model.config.image_token_id).int()} if self._inputs else {}
        self._model.model.rope_deltas = None  # Qwen remembers the last prompt's
        return self._model(ids, **self._inputs, **kinds, use_cache=use_cache)


_model = functools.cache(tiny.reference_model)
