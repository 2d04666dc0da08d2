"""An adapter and its base in, a plain transformers model out."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from chunk_trl.artifacts.base import SAMPLE, differing, wrong_base
from chunk_trl.artifacts.fingerprint import provenance
from chunk_trl.artifacts.fingerprint.probe import as_list, dtype_name, end_of_turn
from chunk_trl.artifacts.merge.adapter import Adapter, build_skeleton, read_adapter, weight_name
from chunk_trl.artifacts.merge.edits import DoesNotFit, needs_peft, plan_edits
from chunk_trl.artifacts.merge.in_memory import load_base, merge_in_memory
from chunk_trl.artifacts.merge.quantized import (
    BASE_WEIGHTS,
    FLOAT,
    QUANTIZED,
    Quantization,
    Requantized,
    choose_base_weights,
    forget_last_weight,
)
from chunk_trl.artifacts.merge.streaming import Rounding, merge_streaming, stored_edits
from chunk_trl.artifacts.objections import leave_objections, objections_to
from chunk_trl.artifacts.saving import why_unmergeable
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, naming, shards
from chunk_trl.model_folder.atomic import refuse_taken, whole_or_absent
from chunk_trl.model_folder.source import Base, find_base
from chunk_trl.models.carry_over import add_companions, carry_weights, is_same_model

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
MUCH_ROUNDED_AWAY = 0.25
_OF_THE_RUN = (files.FINGERPRINT, files.REPORT, files.PLOT, files.TRAINED_ROWS)


@dataclass(frozen=True)
class MergeResult:
    folder: Path
    base: str
    dtype: str
    rounded_away: float
    """The share of the update that `dtype` loses, from 0 to 1."""
    notes: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        return "\n".join([*self.notes, *(f"Warning: {warning}" for warning in self.warnings)])


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).removeprefix("torch.")
    if (name := _SHORT_DTYPES.get(name, name)) not in DTYPES:
        raise InputError(
            f"--dtype {dtype} is not one of auto, {', '.join(DTYPES)}; a merge always gives float weights."
        )
    return DTYPES[name]


def _choose_base(adapter: Adapter, name: str | None, revision: str | None) -> Base:
    recorded = adapter.config.base_model_name_or_path
    if not (name or recorded):
        raise InputError(f"{adapter.folder / files.ADAPTER_CONFIG} names no base model; give it with --base.")
    base = find_base(name or recorded, revision or (adapter.revision if name in (None, recorded) else None))
    # Without a fingerprint to compare the weights with, the revision is all there is to go by.
    if adapter.fingerprint is None and revision and adapter.revision and base.name == recorded:
        pinned = find_base(recorded, adapter.revision)
        if pinned.commit != base.commit:
            raise wrong_base(base, adapter.trained_on, "the revision is another")
    return base


def _verify(adapter: Adapter, sample: Callable[[str], torch.Tensor | None]) -> None:
    marks = adapter.fingerprint["base"]["marks"] if adapter.fingerprint else {}
    if changed := differing(marks, sample):
        raise DoesNotFit(f"{len(changed)} of {len(marks)} weights differ from those in training, first {changed[0]}")


def _write_weights(
    adapter: Adapter,
    base: Base,
    skeleton: Any,
    dtype: torch.dtype | None,
    quantization: Quantization | None,
    folder: Path,
) -> tuple[torch.dtype, Rounding, list[str]]:
    quantized = getattr(skeleton.config, "quantization_config", None) is not None
    checkpoint = {} if quantized else base.checkpoint()
    if dtype is None:
        stored = shards.commonest_dtype(checkpoint.values()) if checkpoint else skeleton.config.dtype
        name = adapter.fingerprint["dtype"] if adapter.fingerprint else dtype_name(stored)
        dtype = DTYPES.get(name, torch.float32)
    requantized = quantization.weights_in(skeleton) if quantization else {}
    reason = needs_peft(adapter)
    if not checkpoint:
        reason = f"its base is stored {'quantized' if quantized else 'without safetensors'}"
    if reason is None:
        layout = naming.locate(skeleton, checkpoint, skeleton.state_dict())
        edits = plan_edits(adapter, skeleton)
        keys, by_key = layout.direct, stored_edits(skeleton, checkpoint, layout, edits)
        if by_key is not None and not layout.made.intersection(requantized):
            _verify(adapter, lambda name: checkpoint[keys[name]].read(0, SAMPLE) if name in keys else None)
            as_base = is_same_model(files.read_json(base.folder / files.CONFIG), skeleton.config.to_dict())
            for name in requantized.keys() & keys:
                assert quantization
                stored_as = vars(checkpoint[keys[name]])
                checkpoint[keys[name]] = Requantized(
                    **stored_as, quantization=quantization, transposed=requantized[name]
                )
            rounding = merge_streaming(skeleton, checkpoint, layout, edits | by_key, dtype, folder, as_base=as_base)
            forget_last_weight()
            return dtype, rounding, []
        reason = "it changes weights that transformers rearranges on loading"
    model = load_base(base, skeleton, adapter)
    weights = model.state_dict()
    replaced = {weight_name(key) for key in adapter.tensors}
    _verify(adapter, lambda name: None if name in replaced or name not in weights else weights[name].flatten()[:SAMPLE])
    for name, transposed in requantized.items():
        assert quantization
        weights[name].copy_(quantization.round_trip(weights[name], transposed))
    note = f"PEFT merged this adapter with the whole model in memory, because {reason}."
    rounding = merge_in_memory(model, adapter, dtype, folder)
    carry_weights(model, base, folder)
    return dtype, rounding, [note]


def _export_lora(adapter: Adapter, target: Path) -> MergeResult:
    if not adapter.is_lora:
        raise InputError(f"--as_lora takes a CURLoRA adapter, and {adapter.folder} holds one of type {adapter.method}.")
    adapter.config.revision = adapter.revision
    with whole_or_absent(target) as folder:
        adapter.save(folder)
        copy_from_adapter(adapter.folder, folder)
    note = f"Wrote the equal plain LoRA adapter of rank {adapter.config.r} to {target}; stock PEFT loads it."
    return MergeResult(target, adapter.trained_on, "float32", 0.0, [note], [])


def merge_adapter(
    adapter_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    as_lora: bool = False,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    base_weights: str | None = None,
) -> MergeResult:
    """Merge a PEFT adapter into its base, and write a model that plain transformers loads.

    `dtype` defaults to the one the model was trained in, or failing that the base's; and to float32 if that would round
    much of the update away. `as_lora` writes a CURLoRA adapter as the equal LoRA adapter instead. `base` and `revision`
    say where the base is, if it has moved. After training on a quantized base, `base_weights` is `quantized` for the
    weights that training saw or `float` for the originals, which are the default only if measured to be no worse.
    `output_dir` must be absent or empty, and appears whole or not at all.

    Example:
        >>> print(merge_adapter("runs/curlora", "runs/merged", dtype="bfloat16"))
    """
    wanted = parse_dtype(dtype)
    if base_weights not in (None, *BASE_WEIGHTS):
        raise InputError(f"base_weights is {base_weights!r}; use {' or '.join(BASE_WEIGHTS)}.")
    target = Path(output_dir).expanduser()
    source = files.model_folder(adapter_dir)
    refuse_taken(target)
    adapter = read_adapter(source)
    if as_lora:
        if wanted or base or revision or base_weights:
            raise InputError(
                "--as_lora is exact and reads no base; leave out --dtype, --base, --base_weights and --revision."
            )
        return _export_lora(adapter, target)
    if reason := why_unmergeable(adapter.config):
        raise InputError(f"{reason}, checked or pushed. Load it with PEFT, and share it as it is with `hf upload`.")

    found = _choose_base(adapter, os.fspath(base) if base else None, revision)
    skeleton = build_skeleton(adapter, found.config())
    if getattr(skeleton.config, "quantization_config", None) is None:
        quantization, about_quantization, warnings = choose_base_weights(adapter, base_weights)
    else:
        quantization, warnings = None, []
        about_quantization = ["The base is stored quantized. Its dequantized weights, which training saw, were used."]
    with whole_or_absent(target) as folder, torch.no_grad():
        try:
            used, rounding, notes = _write_weights(adapter, found, skeleton, wanted, quantization, folder)
            if wanted is None and (lost := rounding.lost) > MUCH_ROUNDED_AWAY:
                why = f"The weights are float32, since {dtype_name(used)} would round away {lost:.0%} of the update."
                shutil.rmtree(folder)
                folder.mkdir()
                skeleton = build_skeleton(adapter, found.config())  # merging has changed its config
                used, rounding, notes = _write_weights(adapter, found, skeleton, torch.float32, quantization, folder)
                notes.insert(0, why)
        except DoesNotFit as error:
            raise wrong_base(found, adapter.trained_on, str(error)) from None
        notes += copy_companions(source, found, folder, generates=skeleton.can_generate())
        record = {
            "format_version": files.FORMAT_VERSION,
            "base": provenance.describe_base(found.name, found.commit),
            "run": {"method": adapter.method, "settings": adapter.settings, "datasets": []},
            "dtype": dtype_name(used),
            "base_weights": QUANTIZED if quantization else FLOAT,
            "rounded_away": rounding.lost,
            "changes_weights": bool(rounding.update),
            "checksums": shards.checksums(folder),
        }
        files.write_json(folder / files.MERGE_RECORD, record)

    name = dtype_name(used)
    if rounding.lost > MUCH_ROUNDED_AWAY:
        warnings.append(f"Much of the update is lost in {name}; --dtype float32 keeps it.")
    if not rounding.update:
        warnings.append("The adapter changes none of the base's weights. Was it saved before training?")
    if adapter.fingerprint is None:
        notes.append(
            "The adapter has no fingerprint, so only the names and shapes of the base's weights were verified."
        )
        if base and os.fspath(base) != adapter.config.base_model_name_or_path:
            warnings.append(f"The adapter names {adapter.trained_on} as its base, and was merged into {found}.")
    summary = f"Merged the {adapter.method} adapter into {found}; {name} rounds away {rounding.lost:.1%} of the update."
    return MergeResult(target, str(found), name, rounding.lost, [summary, *about_quantization, *notes], warnings)


def _copy(source: Path | None, target: Path) -> None:
    if source is not None and source.is_file():
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)


def copy_from_adapter(adapter: Path, folder: Path) -> None:
    names = (*files.TOKENIZER, *files.PROCESSOR, *files.templates_in(adapter), files.GENERATION_CONFIG, *_OF_THE_RUN)
    for name in names:
        _copy(adapter / name, folder / name)
    leave_objections(folder, objections_to(adapter))


def _stop_on_end_of_turn(folder: Path) -> list[str]:
    """PEFT saves no generation config, so a token that training taught may be unknown to the base's."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stop = end_of_turn(tokenizer)
    except Exception:  # A tokenizer or template that does not work is for the check to report.
        return []
    path = folder / files.GENERATION_CONFIG
    if path.is_file():
        settings = files.read_json(path)
    else:
        config = files.read_json(folder / files.CONFIG)
        settings = {name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    stops = as_list(settings.get("eos_token_id"))
    if stop is None or stop in stops:
        return []
    settings.pop("_from_model_config", None)
    files.write_json(path, {**settings, "eos_token_id": [stop, *stops]})
    return [f"Generation now also stops on {tokenizer.decode([stop])!r}, which ends an answer in the chat template."]


def copy_companions(adapter: Path, base: Base, folder: Path, *, generates: bool) -> list[str]:
    """The adapter's files win over the base's. Returns notes for the user."""
    own_tokenizer = files.has_tokenizer(adapter)
    inherited = [] if own_tokenizer else [*files.TOKENIZER, *files.templates_in(base.folder)]
    for name in (*inherited, files.GENERATION_CONFIG):
        _copy(base.file(name), folder / name)
    copy_from_adapter(adapter, folder)
    add_companions(base, folder)
    if not generates:
        (folder / files.GENERATION_CONFIG).unlink(missing_ok=True)
    if not own_tokenizer:
        found = "the base's is used" if files.has_tokenizer(folder) else "neither has the base, so the result has none"
        return [f"The adapter has no tokenizer; {found}."]
    return _stop_on_end_of_turn(folder) if generates and not (adapter / files.GENERATION_CONFIG).is_file() else []
