"""Tiny random bf16 models of current architectures, saved as their repos are: outer class, processor, extras."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import VOCAB_SIZE, tiny_tokenizer

_TEXT = dict(vocab_size=VOCAB_SIZE + 5, pad_token_id=0, bos_token_id=1, eos_token_id=2, num_hidden_layers=2)
_TEXT |= dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
_MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2], mrope_interleaved=True)
_HYBRID = _TEXT | dict(
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    rope_parameters=_MROPE | dict(partial_rotary_factor=1.0),
)
_ROUTED = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=24)
_TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
_PATCHES = _TOWER | dict(image_size=8, patch_size=4)
_QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=32, patch_size=2)
_QWEN_TOWER |= dict(num_position_embeddings=4)
_SLIDING = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"])

# model_type -> the config's fields
CURRENT = {
    "qwen3_5": dict(text_config=_HYBRID, vision_config=_QWEN_TOWER),
    "gemma3": dict(text_config=_TEXT | _SLIDING, vision_config=_PATCHES, mm_tokens_per_image=4),
    "mistral3": dict(
        text_config=_TEXT | dict(model_type="ministral3"),
        vision_config=_PATCHES | dict(model_type="pixtral", head_dim=8),
    ),
    "qwen3_moe": _TEXT | _ROUTED,
    "gpt_oss": _TEXT | _SLIDING | dict(num_local_experts=3, num_experts_per_tok=2, intermediate_size=24),
    "phi3": _TEXT,
    "llama4": dict(
        text_config=_TEXT | dict(num_local_experts=3, intermediate_size=24, intermediate_size_mlp=48),
        vision_config=_PATCHES | dict(vision_output_dim=16, projector_input_dim=16, projector_output_dim=16),
    ),
    "qwen3_5_moe": dict(
        text_config=_HYBRID | _ROUTED | dict(shared_expert_intermediate_size=24), vision_config=_QWEN_TOWER
    ),
    "qwen3_vl": dict(
        text_config=_TEXT | dict(rope_parameters=_MROPE), vision_config=_QWEN_TOWER | dict(deepstack_visual_indexes=[0])
    ),
    "gemma4": dict(
        text_config=_TEXT | _SLIDING | dict(global_head_dim=16, vocab_size_per_layer_input=VOCAB_SIZE + 5),
        vision_config=_TOWER | dict(num_key_value_heads=2, head_dim=8, patch_size=2, position_embedding_size=4),
    ),
}
TOWER_WORDS = ("visual", "vision", "multi_modal_projector")


def current_model(kind, **overrides):
    config = transformers.AutoConfig.for_model(kind, **CURRENT[kind] | overrides)
    loader = "AutoModelForImageTextToText" if "vision_config" in CURRENT[kind] else "AutoModelForCausalLM"
    torch.manual_seed(0)
    return getattr(transformers, loader).from_config(config)


def save_current(folder, kind):
    current_model(kind).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("Use it well.\n")
    if "vision_config" in CURRENT[kind]:
        for name in ("preprocessor_config.json", "processor_config.json"):
            (folder / name).write_text(json.dumps({"stands_in_for": name}))
    if kind.startswith("qwen3_5"):
        tensors = {key: values.clone() for key, values in load_file(folder / "model.safetensors").items()}
        tensors["mtp.fc.weight"] = torch.randn(32, 64).bfloat16()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_base_with_other_values(folder, base):
    """The same class, names and files; the same towers and unloaded tensors, to the bit; another language model."""
    configs = [json.loads((place / "config.json").read_text()) for place in (folder, base)]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    assert configs[0].keys() >= configs[1].keys()
    assert {path.name for path in base.iterdir()} <= {path.name for path in folder.iterdir()}
    after, before = load_file(folder / "model.safetensors"), load_file(base / "model.safetensors")
    assert after.keys() == before.keys()
    kept = {key for key in before if key.startswith("mtp.") or any(word in key for word in TOWER_WORDS)}
    for key in kept:
        assert after[key].dtype == before[key].dtype and torch.equal(after[key], before[key]), key
    changed = {key for key in before.keys() - kept if not torch.equal(after[key].float(), before[key].float())}
    assert changed
    return changed
