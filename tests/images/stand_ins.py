"""Pictures, and a tokenizer for checkpoints that come without one."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.prompts.toys import FAMILIES


def picture(width, height, seed=0):
    """Smooth, so that scaling keeps it, and different in every part and channel."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image, format="PNG"):
    return f"data:image/{format.lower()};base64,{base64.b64encode(saved(image, format)).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def write_tokenizer(folder, model_type, placed=None):
    """A token for each byte, the family's chat markers, and more markers at the ids that `placed` gives them."""
    gemma = model_type == "gemma4"
    special, plain = FAMILIES["gemma4" if gemma else "qwen3"]
    markers = {index: text for text, index in (placed or {}).items()}
    tokens = ["<pad>", *special, *plain, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [markers.get(index, f"unused{index}") for index in range(len(tokens), max(markers, default=0) + 1)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*special, *markers.values()])
    tokenizer.add_tokens(plain)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"eos_token": special[0]} | ({"bos_token": special[1]} if gemma else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"tokenizer_class": "PreTrainedTokenizerFast"}))
