"""What two engines must share for a cache to mean the same on both."""

from __future__ import annotations

import array
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def model_name(model: Any, load: Any) -> str:
    """Describes a `ModelConfig`. Equal weights get equal names, whatever their folders are called."""
    rope = json.dumps(getattr(model.hf_text_config, "rope_parameters", None), sort_keys=True, default=str)
    return (
        f"{model.architecture} in {model.dtype}, quantisation {model.quantization}, "
        f"rope {hashlib.sha256(rope.encode()).hexdigest()[:8]}, weights {_weights(model, load)}"
    )


def _weights(model: Any, load: Any) -> str:
    if load.load_format == "dummy":
        return "dummy"
    folder = _folder(model, load)
    files = sorted(folder.glob("*.safetensors")) if folder else []
    if not files:
        return f"{model.model_weights or model.model} at revision {model.revision}"
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _folder(model: Any, load: Any) -> Path | None:
    if Path(model.model).exists():
        return Path(model.model)
    for name in ("model.safetensors.index.json", "model.safetensors"):
        cached = try_to_load_from_cache(model.model, name, cache_dir=load.download_dir, revision=model.revision)
        if isinstance(cached, str):
            return Path(cached).parent
    return None


def prompt_tag(request: Any) -> bytes:
    """Covers the whole prompt, so it is taken before a prefill shortens that."""
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    lora = request.lora_request and request.lora_request.lora_name
    digest = hashlib.sha256(json.dumps([request.num_prompt_tokens, request.cache_salt, lora, media]).encode())
    digest.update(array.array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
