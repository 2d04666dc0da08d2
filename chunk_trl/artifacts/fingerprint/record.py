"""A small record of how the live model answered before and after training, for the check to reproduce.

The probes are fixed texts, and the tokens recorded at each position are chosen before training, so the record says
nothing about the training data and can go into a public repo.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from chunk_trl.artifacts.base import SAMPLE, describe_layout, mark
from chunk_trl.artifacts.fingerprint import provenance, summary, unquantized
from chunk_trl.artifacts.fingerprint.image_probe import image_scores
from chunk_trl.artifacts.fingerprint.probe import (
    chat_ids,
    digest,
    dtype_name,
    embeddings_are_equal,
    is_ordinary,
    main_dtype,
    pick,
    positions,
    score,
)
from chunk_trl.artifacts.fingerprint.weights import head_is_frozen, is_sharded, score_sharded, summarize_weights
from chunk_trl.artifacts.saving import why_unmergeable
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards
from chunk_trl.model_folder.source import loaded_base
from chunk_trl.models.adapted import active_config, plain_name, unwrapped
from chunk_trl.models.new_tokens import new_tokens
from chunk_trl.models.split_weights import full_shape, is_partitioned
from chunk_trl.models.vision import Vision

TEXTS = [
    "The river rises in the hills and reaches the sea after 240 km. In spring, when the snow melts, it floods.",
    "Question: What is 12 + 30?\nAnswer: 12 + 30 = 42.\n\ndef area(w, h):\n    return w * h  # Größe, 面积",
]
_CHAT = [
    {"role": "user", "content": "Why is the sky blue?"},
    {"role": "assistant", "content": "Air scatters blue light more than red light."},
]
_LONGEST_PROBE = 96
_LIKELIEST = 4
_ADDED_TOKENS = 32
_FIELDS = ("probes", "columns", "spread", "dtype", "quantization", "live", "unquantized", "tied", "tokenizer", "base")
_SINCE_2 = ("configs", "summaries", "checksums", "frozen_head", "layout")
# Settings that training may change in memory and that an adapter's folder has no other place for.
_CONFIG_FIELDS = (
    "vocab_size",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "id2label",
    "problem_type",
    "rope_parameters",
)
# These initialisations rewrite the base's weights; PEFT repeats that when it loads the adapter.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class Baseline:
    """What must be known from before training."""

    probes: list[list[int]]
    columns: list[list[list[int]]]
    values: list[float] | None
    revision: str | None
    marks: dict[str, str]
    layout: dict[str, Any] | None = None


def _parts(model: Any, tokenizer: Any) -> tuple[Any, Any, Any]:
    """The transformers model, its adapter's config or None, and the tokenizer (which may sit in a processor)."""
    return unwrapped(model), active_config(model), getattr(tokenizer, "tokenizer", tokenizer)


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with every flag put back afterwards: `disable_adapter` does not restore `requires_grad`."""
    modes = {module: module.training for module in model.modules()}
    trainable = {weight: weight.requires_grad for weight in model.parameters()}
    model.eval()
    for layer in unquantized.quantized_layers(model).values():
        # In evaluation mode bitsandbytes may repack the weight for CPU inference, after which it cannot train.
        layer.training = True
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for weight, flag in trainable.items():
            weight.requires_grad_(flag)


def _score(model: Any, probes: list[list[int]]) -> list[torch.Tensor]:
    inner = unwrapped(model)
    return score_sharded(model, inner, probes) if is_sharded(model) else score(inner, probes)


def _probes(model: Any, tokenizer: Any) -> list[list[int]]:
    rows = min(len(tokenizer), full_shape(model.get_input_embeddings().weight)[0])
    longest = min(_LONGEST_PROBE, positions(model) or _LONGEST_PROBE)
    probes = [tokenizer(text, truncation=True, max_length=longest - 4)["input_ids"] for text in TEXTS]
    if model.get_output_embeddings() is not None:
        # Added tokens come last, and are the likeliest to be lost in a merge.
        probes[-1] += range(rows - 4, rows)
    else:
        # A classifier gives one row of logits for a whole probe, and two rows are too few to judge by.
        phrases = (phrase for text in TEXTS for phrase in re.split(r"(?<=[.,?:])\s+", text))
        probes += [tokenizer(phrase, truncation=True, max_length=longest)["input_ids"] for phrase in phrases]
    if tokenizer.chat_template:
        with suppress(Exception):  # A template that rejects a plain chat is for the check to report.
            probes.append(chat_ids(tokenizer, _CHAT, prompt=False)[-longest:])
    return [kept for ids in probes if (kept := [token for token in ids if 0 <= token < rows])]


def _columns(scores: torch.Tensor, vocabulary: int, *, likeliest: bool) -> list[list[int]]:
    positions, classes = scores.shape
    if classes <= 4 * _LIKELIEST:
        return [list(range(classes))] * positions
    # One of the last tokens at each position, and one that strides through the vocabulary.
    size = min(classes, vocabulary)
    fixed = [[size - 1 - position % min(4, size), position * 7919 % size] for position in range(positions)]
    if not likeliest:
        return fixed
    return [top + more for top, more in zip(scores.topk(_LIKELIEST).indices.tolist(), fixed, strict=True)]


def rewrites_base(adapter_config: dict[str, Any]) -> bool:
    return str(adapter_config.get("init_lora_weights")).lower().startswith(_REWRITING_INITS)


def _marks(model: nn.Module, adapter_config: Any) -> dict[str, str]:
    """Hashes of the base's frozen float weights, by which a merge knows that base again."""
    if adapter_config is None:
        return {}
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]  # type: ignore[operator]
    resizable = {weight for module in embeddings if module is not None for weight in module.parameters()}
    rewritten = rewrites_base(vars(adapter_config))
    return {
        plain_name(name): mark(weight)
        for name, weight in model.named_parameters()
        if is_ordinary(weight) and weight.is_floating_point() and not weight.requires_grad
        if not is_partitioned(weight)
        if not (rewritten and ".base_layer." in name) and not (weight in resizable and weight.numel() < 2 * SAMPLE)
        if ".original_module." not in name and not {"default", "ref"} & set(name.split("."))
    }


def take_baseline(model: Any, tokenizer: Any, *, revision: str | None = None, untrained: bool = True) -> Baseline:
    """Probe the model before training. `revision` is the one it was loaded at.

    `untrained=False` says that the weights have already moved, as after a resume. An adapter's base is still there
    to be probed; of a fully tuned model, the check can then not say that it differs from its base.
    Under ZeRO-3 or FSDP2 every process must call this, once the engine is set up.
    """
    inner, adapter_config, tokenizer = _parts(model, tokenizer)
    if adapter_config is not None and why_unmergeable(adapter_config):
        return Baseline([], [], None, None, {})
    probes = _probes(inner, tokenizer)
    with _probing(model):
        if adapter_config is None:
            scores = _score(model, probes)
        else:
            with model.disable_adapter():
                scores = _score(model, probes)
            try:
                _score(model, [probes[0][-4:]])
            except ValueError as error:
                # TRL's loss never calls the head, so such a model trains without a complaint.
                raise InputError(
                    f"PEFT cannot run this adapter for inference ({error}). On a model with tied embeddings, do not "
                    "combine trainable_token_indices with modules_to_save=['lm_head']."
                ) from error
    known = untrained or adapter_config is not None
    columns = [_columns(values, len(tokenizer), likeliest=known) for values in scores]
    revision = revision or getattr(adapter_config, "revision", None)
    base = loaded_base(inner.name_or_path, revision)
    commit = base.commit if base else None
    values = pick(scores, columns) if known else None
    return Baseline(probes, columns, values, commit, _marks(inner, adapter_config), describe_layout(inner, commit))


def _quantization(model: Any) -> str | None:
    config = getattr(model.config, "quantization_config", None)
    if config is None:
        return None
    return "8-bit" if getattr(config, "load_in_8bit", False) else "4-bit"


def _uses_tf32() -> bool:
    """The older switch raises once the newer one, which an older torch lacks, has been set."""
    products = torch.backends.cuda.matmul
    return products.fp32_precision == "tf32" if hasattr(products, "fp32_precision") else products.allow_tf32


def _tied_by_identity(model: Any) -> bool | None:
    """For weights whose values are not at hand. None if that does not settle it."""
    if (head := model.get_output_embeddings()) is None or not hasattr(head, "weight"):
        return None
    return head.weight is model.get_input_embeddings().weight or (
        None if getattr(model.config, "tie_word_embeddings", False) else False
    )


def _probe_with(weights: unquantized.Weights, model: Any, baseline: Baseline) -> dict[str, list[float]]:
    inner = unwrapped(model)
    with unquantized.unquantized(weights):
        trained = pick(score(inner, baseline.probes), baseline.columns)
        with model.disable_adapter():
            return {"trained": trained, "base": pick(score(inner, baseline.probes), baseline.columns)}


def _probe_image(model: Any, tokenizer: Any, vision: Vision) -> dict[str, Any]:
    length, scores = image_scores(model, tokenizer, vision)
    columns = [_columns(scores, len(tokenizer), likeliest=False)]
    settings = provenance.scrub(vision.settings)
    return {"settings": settings, "prompt_tokens": length, "columns": columns, "trained": pick([scores], columns)}


def record_fingerprint(
    model: Any,
    tokenizer: Any,
    output_dir: str | os.PathLike[str],
    baseline: Baseline | None,
    *,
    args: Any = None,
    objective: str | None = None,
    stop_token_ids: Iterable[int] = (),
    datasets: Iterable[str | None] = (),
    revision: str | None = None,
    base_losses: dict[str, float] | None = None,
    vision: Vision | None = None,
    write: bool = True,
) -> None:
    """Probe the trained model and write fingerprint.json; beside an adapter, also the generation config.

    Call it once the weights are saved there. An adapter that cannot be merged gets no fingerprint, since no plain model
    could reproduce it. Without a `baseline`, one is taken now, of the base at `revision`. Under ZeRO-3 or FSDP2 every
    process must call this, and only one with `write`. `base_losses` are those of an adapter on its `quantized`
    base and on the `float` one, on the same rows. With the `vision` that its rows had, it is shown an image too.
    """
    inner, adapter_config, tokenizer = _parts(model, tokenizer)
    folder = Path(output_dir)
    if write:
        folder.mkdir(parents=True, exist_ok=True)
        if adapter_config is not None and inner.can_generate() and not (folder / files.GENERATION_CONFIG).exists():
            inner.generation_config.to_json_file(folder / files.GENERATION_CONFIG)
    if adapter_config is not None and why_unmergeable(adapter_config):
        return
    baseline = baseline or take_baseline(model, tokenizer, revision=revision, untrained=False)
    quantization, in_shards = _quantization(inner), is_sharded(model)
    with _probing(model):
        scores = _score(model, baseline.probes)
        image = _probe_image(inner, tokenizer, vision) if vision and not in_shards else None
        floats = quantized = None
        if adapter_config is not None and not in_shards and (quantized := unquantized.describe_quantization(inner)):
            weights = unquantized.float_weights(inner, baseline.revision, baseline.marks)
            floats = _probe_with(weights, model, baseline) if weights else None
            quantized["dequantized"] = _probe_with(unquantized.dequantized_weights(inner), model, baseline)
            quantized["losses"] = base_losses
    if not write:
        return
    joined = torch.cat(scores)
    spread = joined.std(-1).mean() if inner.get_output_embeddings() is not None else joined.square().mean().sqrt()
    dtype = main_dtype(inner)
    if in_shards and (getattr(args, "bf16", False) or getattr(args, "fp16", False)):
        dtype = torch.bfloat16 if args.bf16 else torch.float16  # FSDP2 keeps fp32 weights and computes in this
    config = inner.config.get_text_config().to_dict()
    texts = [*TEXTS, " ".join(map(str, list(tokenizer.added_tokens_decoder.values())[:_ADDED_TOKENS])) or "."]
    record = {
        "format_version": files.FINGERPRINT_VERSION,
        "architecture": type(inner).__name__,
        "adapter": adapter_config is not None,
        "dtype": dtype_name(dtype),
        "tf32": inner.device.type == "cuda" and _uses_tf32(),
        "quantization": quantization,
        "base": {**provenance.describe_base(inner.name_or_path, baseline.revision), "marks": baseline.marks},
        "run": provenance.describe_run(adapter_config, args, objective, datasets),
        "config": {name: config[name] for name in _CONFIG_FIELDS if config.get(name) is not None},
        "tied": _tied_by_identity(inner) if in_shards else embeddings_are_equal(inner),
        "tokenizer": {
            "vocabulary": digest(tokenizer.get_vocab()),
            "texts": texts,
            "encoded": [tokenizer(text)["input_ids"] for text in texts],
            "template": digest(tokenizer.chat_template) if tokenizer.chat_template else None,
            "stop_token_ids": [int(token) for token in stop_token_ids],
            "new_tokens": sorted(new_tokens(tokenizer)),
            "chat_features": sorted(getattr(inner, "chat_features", ())),
        },
        "probes": baseline.probes,
        "columns": baseline.columns,
        "spread": spread.item(),
        "live": {"trained": pick(scores, baseline.columns), "base": baseline.values},
        "unquantized": floats,
        "quantized": quantized,
        "configs": provenance.scrub(summary.configs(inner)),
        "summaries": summarize_weights(inner, adapted=adapter_config is not None),
        "checksums": shards.checksums(folder) if adapter_config is None else {},
        "frozen_head": head_is_frozen(inner),
        "layout": baseline.layout,
        **({"image": image} if image else {}),
    }
    files.write_json(folder / files.FINGERPRINT, record, indent=None)


def read_fingerprint(folder: Path) -> dict[str, Any] | None:
    """Of any version. What an older one lacks is None."""
    if (record := files.read_record(folder / files.FINGERPRINT)) is None:
        return None
    if record["format_version"] == 1:
        record |= dict.fromkeys(_SINCE_2)
    if absent := [field for field in (*_FIELDS, *_SINCE_2) if field not in record]:
        raise InputError(f"{folder / files.FINGERPRINT} lacks {absent[0]!r}; restore it from the run's output.")
    return record
