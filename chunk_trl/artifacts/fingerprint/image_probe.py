"""The image that the checks show a model. It is drawn here, so that no record holds anything of the training data.

The check's fresh process uses this file too, hence the relative imports.
"""

from typing import TYPE_CHECKING, Any

import torch

from ...models.vision import Vision
from .probe import score

if TYPE_CHECKING:
    from PIL.Image import Image

QUESTION = "What is in this image?"
ANSWER = "A red disc and a blue square."


def drawn_image(side: int = 512) -> "Image":
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (side, side), (236, 232, 220))
    canvas = ImageDraw.Draw(image)
    canvas.ellipse([side * share for share in (0.1, 0.1, 0.55, 0.55)], fill=(210, 40, 40))
    canvas.rectangle([side * share for share in (0.6, 0.55, 0.9, 0.85)], fill=(40, 70, 200))
    return image


def image_scores(model: Any, tokenizer: Any, vision: Vision, answer: str = ANSWER) -> tuple[int, torch.Tensor]:
    """The prompt's length, and [1 + the answer's tokens, vocabulary] log-probabilities from its last token on."""
    image, parts = drawn_image(), [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    prompt = tokenizer.encode(text.replace(vision.token, vision.expansion(image.size).text), add_special_tokens=False)
    ids = prompt + tokenizer.encode(answer, add_special_tokens=False)
    inputs = vision.inputs(torch.tensor([ids]), [[image]]) | {"logits_to_keep": len(ids) - len(prompt) + 1}
    return len(prompt), score(model, [ids], inputs)[0][len(prompt) - len(ids) - 1 :]
