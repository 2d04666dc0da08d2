"""Tiny random models that take images, saved with their real processors, and rows that only an image answers."""

import json
import random

import torch
import transformers
from PIL import Image

from tests.artifacts.llama_runs import byte_fallback_tokenizer
from tests.current import CURRENT

COLOURS = {"red": (220, 30, 30), "green": (30, 190, 60), "blue": (30, 60, 220)}
QUESTION = "Which colour?"
_QWEN = dict(image_token="<|image_pad|>", video_token="<|video_pad|>")
_QWEN |= dict(vision_start_token="<|vision_start|>", vision_end_token="<|vision_end|>")
_GEMMA = dict(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
_SOUND = dict(audio_token="<sound>", boa_token="<boa>", eoa_token="<eoa>")
_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_QWEN_IMAGES = dict(image_processor_type="Qwen2VLImageProcessor", patch_size=2, image_mean=[0.5] * 3)
_QWEN_IMAGES |= dict(size=dict(shortest_edge=16, longest_edge=1024), image_std=[0.5] * 3)
_QWEN_PROCESSOR = (_QWEN, "<|vision_start|><|image_pad|><|vision_end|>", "Qwen3VLProcessor", _QWEN_IMAGES, {})
# The special tokens, what the template writes for an image, the processor, its image settings, and its own.
PROCESSORS = {
    "idefics3": (
        [*_SMOL, *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))],
        "<image>",
        "Idefics3Processor",
        dict(image_processor_type="Idefics3ImageProcessor", size=dict(longest_edge=32))
        | dict(max_image_size=dict(longest_edge=16), image_mean=[0.5] * 3, image_std=[0.5] * 3),
        dict(image_seq_len=4),
    ),
    "qwen3_5": _QWEN_PROCESSOR,
    "qwen3_vl": _QWEN_PROCESSOR,
    "gemma3": (
        _GEMMA,
        "<boi>",
        "Gemma3Processor",
        dict(image_processor_type="Gemma3ImageProcessor", size=dict(height=8, width=8)),
        dict(image_seq_length=4),
    ),
    "gemma4": (
        _GEMMA | _SOUND | dict(video_token="<|video|>"),
        "<soft>",
        "Gemma4Processor",
        dict(image_processor_type="Gemma4ImageProcessor", patch_size=2, pooling_kernel_size=2, max_soft_tokens=140),
        dict(feature_extractor=dict(feature_extractor_type="Gemma4AudioFeatureExtractor")),
    ),
    "mistral3": (
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        "PixtralProcessor",
        dict(image_processor_type="PixtralImageProcessor", patch_size=4, size=dict(longest_edge=32)),
        dict(patch_size=4, spatial_merge_size=2),
    ),
}
FAMILIES = [kind for kind in PROCESSORS if kind != "mistral3" or transformers.utils.is_torchvision_available()]
_SMOL_CONFIG = dict(
    text_config=CURRENT["phi3"] | dict(model_type="llama", architectures=["LlamaForCausalLM"]),
    vision_config=CURRENT["gemma3"]["vision_config"] | dict(image_size=16),
    scale_factor=2,
    pad_token_id=0,
)
_TOWERS = {"gemma4": dict(position_embedding_size=128, pooling_kernel_size=2), "mistral3": dict(image_size=32)}


def template(image):
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<done>\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )


def save_seeing(folder, kind="idefics3", text=None, tower=None, images=None, own=None):
    """`text` and `tower` change the two configs, and `images` and `own` the processor's settings."""
    special, written, processor, image_settings, own_settings = PROCESSORS[kind]
    tokenizer = byte_fallback_tokenizer(template(written))
    tokenizer.add_tokens(list(special.values()) if isinstance(special, dict) else special, special_tokens=True)
    tokenizer.add_tokens(["\n\n"] if kind == "idefics3" else [])  # llama.cpp looks it up
    tokenizer.pad_token = "<unk>"
    tokenizer.save_pretrained(folder)
    if isinstance(special, dict):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)
        tokenizer.save_pretrained(folder)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(special[name]) for name in special if name.endswith("_token")}
    fields = (CURRENT | {"idefics3": _SMOL_CONFIG})[kind]
    sizes = {name: len(tokenizer) for name in fields["text_config"] if name.startswith("vocab_size")}
    config = transformers.AutoConfig.for_model(
        kind,
        **fields
        | dict(text_config=fields["text_config"] | sizes | (text or {}))
        | dict(vision_config=fields["vision_config"] | _TOWERS.get(kind, {}) | (tower or {})),
    )
    for name, id_ in (ids or {"image_token_id": tokenizer.convert_tokens_to_ids(written)}).items():
        setattr(config, name, id_)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma 3 starts it at zero, which would hide the image
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    named = {"processor_class": processor}
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings | (images or {}) | named))
    (folder / "processor_config.json").write_text(json.dumps(own_settings | (own or {}) | named))
    return str(folder)


def paint(path, colour, size=(24, 16), seed=0):
    """Of nearly that colour, so that no two files are the same."""
    draw = random.Random(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, tuple(value + draw.randint(-25, 25) for value in COLOURS[colour])).save(path)
    return path


def colour_rows(folder, count, first=0):
    """In LLaMA-Factory's layout, with images of several shapes in `folder`."""
    rows = []
    for number in range(first, first + count):
        colour, name = list(COLOURS)[number % 3], f"images/{number}.png"
        paint(folder / name, colour, [(24, 16), (16, 16), (8, 28), (20, 20)][number % 4], number)
        turns = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": colour}]
        rows.append({"messages": turns, "images": [name]})
    return rows
