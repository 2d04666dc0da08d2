"""Whether a model keeps packed rows apart.

No attention mask reaches a recurrent or convolutional layer. And a multimodal model may take the positions that mark
where a row starts for those of an image, as Qwen2.5-VL does.
"""

from typing import Any

import torch
from torch import nn

from chunk_trl.errors import InputError
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.precision import fp32_products
from chunk_trl.models.towers import lies_in, towers

_ROW = [5, 6, 7, 8]


def require_rows_apart(model: Any, collator: Any) -> None:
    """Pack two rows with `collator`, and refuse if the second one's outputs depend on the first."""
    model = unwrapped(model)
    left_out = towers(model)
    modules = (module for name, module in model.named_modules() if not lies_in(name, left_out))
    mixers = (module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children()))
    mixer = next(mixers, None)
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    is_hybrid = mixer is not None or "linear_attention" in kinds
    if not (is_hybrid or left_out):
        return
    try:
        mixing = "carry their state from one row into the next" if is_hybrid else "let one row see the row before it"
        reason = mixing if _leaks(model, collator) else None
    except ValueError as error:
        reason = f"cannot take packed rows here ({' '.join(str(error).split()).rstrip('.')})"
    if reason:
        layers = "recurrent" if is_hybrid else "attention"
        raise InputError(
            f"--packing and --padding_free do not work with this {model.config.model_type}: its {layers} layers"
            f"{f' ({type(mixer).__name__})' if mixer else ''} {reason}. Drop the flag, and rows are padded instead."
        )


def keeps_rows_apart(model: Any, collator: Any) -> bool:
    """Whether a row that is packed behind another gives what it gives alone. Some families ignore where it starts."""
    model = unwrapped(model)
    try:
        with fp32_products(model):  # FSDP leaves even a large model on the host until it shards it
            return not _leaks(model, collator)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False


def _leaks(model: Any, collator: Any) -> bool:
    batch = collator([{"input_ids": _ROW * 2, "labels": _ROW * 2, "seq_lengths": [len(_ROW)] * 2}])
    inputs = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in batch.items()}
    inputs.pop("labels", None)
    embedded: list[torch.Tensor] = []

    def watch(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    devices = [model.device] if model.device.type == "cuda" else []
    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad(), torch.random.fork_rng(devices):
        states = model.base_model(**inputs, use_cache=False)[0]
        (gradient,) = torch.autograd.grad(states[0, len(_ROW) : 2 * len(_ROW)].sum(), embedded[0])
    return bool(gradient[0, : len(_ROW)].abs().max() > 1e-7 * gradient.abs().max())
