"""Show llama-server the check's own image through the exported tower, and compare its answer with transformers'."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import torch

from chunk_trl.artifacts.check.findings import Finding
from chunk_trl.artifacts.fingerprint.image_probe import QUESTION, drawn_image, image_scores
from chunk_trl.artifacts.gguf import divergence
from chunk_trl.artifacts.gguf.server import Server
from chunk_trl.models.precision import fp32_products
from chunk_trl.models.vision import Vision

_TOKENS_ASKED = 100
# llama.cpp resizes, and marks an image in the prompt, in its own way. These are beyond what the file's type is allowed.
_KL_USUAL, _KL_ALLOWED = 0.1, 1.0
_SPARE_TOKENS = 8


@dataclass(frozen=True)
class ImageReference:
    prompt_tokens: int
    log_probs: torch.Tensor
    """[1, vocabulary], of the answer's first token."""
    server_flags: list[str]
    """What holds llama-server to the processor's limit, where the file cannot."""


def take_image_reference(model: Any, tokenizer: Any, vision: Vision) -> ImageReference:
    with fp32_products(model):
        length, log_probs = image_scores(model, tokenizer, vision, answer="")
    most = vision.most_tokens()
    return ImageReference(length, log_probs, ["--image-max-tokens", str(most)] if most else [])


def image_message(content: bytes, question: str) -> dict[str, Any]:
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"role": "user", "content": parts}


def judge_image(server: Server, reference: ImageReference, type_: str, letter: int, **template_options: Any) -> Finding:
    drawn_image().save(png := io.BytesIO(), "PNG")
    length, likeliest = server.first_token(
        [image_message(png.getvalue(), QUESTION)], _TOKENS_ASKED, letter, **template_options
    )
    kl = divergence.kl_divergence(reference.log_probs, [likeliest])
    usual, allowed = (divergence.KL_ALLOWED[type_] + more for more in (_KL_USUAL, _KL_ALLOWED))
    detail = (
        f"KL divergence {kl:.2g} nats after a drawn image, {allowed:.2g} allowed; its prompt has {length:,} tokens, "
        f"and {reference.prompt_tokens:,} in transformers"
    )
    cause = "The tower's file holds other weights, or llama.cpp prepares images otherwise for this model."
    if kl > allowed:
        return Finding("image", "fail", detail, cause)
    if abs(length - reference.prompt_tokens) > max(_SPARE_TOKENS, reference.prompt_tokens // 20):
        return Finding("image", "warn", detail, "llama.cpp scales or tiles an image otherwise than training did.")
    return Finding("image", "warn", detail, cause) if kl > usual else Finding("image", "pass", detail)
