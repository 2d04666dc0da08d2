"""Judge whether the folder is like what it came from: its configs like training's, its parts like the base's."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chunk_trl.artifacts.check.findings import Finding, Seen, some
from chunk_trl.model_folder import files, shards

# Settings that say how a model is stored or trained, or that another row judges.
_NO_BEARING = re.compile(
    r"_.*|.*dtype|.*_version|architectures|auto_map|quantization_config|use_cache|tie_word_embeddings|id2label|label2id"
    r"|(pad|bos|eos)_token_id|.*(drop|loss|jitter|checkpointing|initializer).*|output_.*|return_dict"
)
# Generation settings that force or forbid tokens. The others are a matter of taste.
_BINDING = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"),
    *("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id"),
)
# Tables that older releases of transformers saved, and that models now compute.
_OBSOLETE = re.compile(r".*\.(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)")
_PROCESSOR_PARTS = {"image_processor", "video_processor", "feature_extractor"}
_TASK_HEAD = re.compile(r".*For(\w+Classification|QuestionAnswering|MultipleChoice)")


def _changes(found: dict[str, Any], trained: dict[str, Any], within: str = "") -> Iterator[str]:
    """A key that one side lacks comes from another release of transformers."""
    for key in sorted(found.keys() & trained.keys()):
        if _NO_BEARING.fullmatch(key):
            continue
        if isinstance(found[key], dict) and isinstance(trained[key], dict):
            yield from _changes(found[key], trained[key], f"{within}{key}.")
        elif found[key] != trained[key]:
            yield f"{within}{key} is {found[key]!s:.60}, and was {trained[key]!s:.60}"


def judge_configs(seen: Seen, fingerprint: dict[str, Any]) -> Finding:
    found, trained = seen["weights"]["configs"], fingerprint["configs"]
    if changed := list(_changes(found["model"], trained["model"])):
        return Finding("config", "fail", some(changed), f"{files.CONFIG} is not the one of training; restore it.")
    names = sorted({*found["generation"], *trained["generation"]})
    now, then = ({name: side["generation"].get(name) for name in names} for side in (found, trained))
    if changed := list(_changes({name: now.get(name) for name in _BINDING}, then)):
        cause = f"{files.GENERATION_CONFIG} forces or forbids other tokens than it did in training; restore it."
        return Finding("config", "fail", some(changed), cause)
    if changed := list(_changes(now, then)):
        return Finding("config", "warn", some(changed), f"{files.GENERATION_CONFIG} was edited after training.")
    return Finding("config", "pass", "the same as in training")


def why_no_base(fingerprint: dict[str, Any]) -> str | None:
    """Why the folder cannot be compared with its base, if it cannot."""
    if fingerprint["format_version"] == 1:
        return "the fingerprint is of an older version, which also holds neither configs nor a summary of the weights"
    if _TASK_HEAD.fullmatch(fingerprint["architecture"]):
        return "a task head has other names than its base"
    if fingerprint["layout"] is None:
        return "the model has none, or it was not at hand in training"
    return None


def _lost_tensors(folder: Path, weights: dict[str, Any], names: list[str]) -> list[str]:
    prefix, head = f"{weights['prefix']}.", f"{weights['head_name']}.weight"
    present = {key.removeprefix(prefix) for key in shards.read_checkpoint(folder)}
    # A checkpoint may hold a tied weight under either of its names, or under both.
    spare = {name.removeprefix(prefix) for name in weights["tied_names"]}
    return [
        name
        for name in names
        if name.removeprefix(prefix) not in present and name.removeprefix(prefix) not in spare
        if not _OBSOLETE.fullmatch(name) and not (weights["embeddings_equal"] and name.endswith(head))
    ]


def _lost_files(folder: Path, names: list[str]) -> list[str]:
    joint = folder / "processor_config.json"
    # transformers now saves a processor's parts in one file.
    if joint.is_file() and _PROCESSOR_PARTS & files.read_json(joint).keys():
        return []
    return [name for name in names if not (folder / name).is_file()]


def judge_base(folder: Path, seen: Seen, fingerprint: dict[str, Any]) -> Finding:
    layout, weights = fingerprint["layout"], seen["weights"]
    wanted = layout["architecture"] or fingerprint["architecture"]
    if weights["class"] != wanted:
        detail = f"it is a {weights['class']}, and its base a {wanted}"
        if weights["class"] == fingerprint["architecture"]:
            return Finding("base", "warn", detail, "It trained as this class, so it lacks what only the base's has.")
        return Finding("base", "fail", detail, "It was loaded as another class and saved again; use the run's output.")
    compared = layout["tensors"] is not None and not weights["quantized"] and bool(shards.weight_files(folder))
    if compared and (lost := _lost_tensors(folder, weights, layout["tensors"])):
        cause = "They were dropped or renamed on saving, and other runtimes look for them; use the run's own output."
        return Finding("base", "fail", f"the base has {some(lost)}, and this model has not", cause)
    if lost := _lost_files(folder, layout["files"]):
        cause = "Without its processor the model takes only text; copy the files from the base."
        return Finding("base", "fail", f"the base has {some(lost)}, and this folder has not", cause)
    return Finding("base", "pass", f"the class{', tensor names' * compared} and files of the base")
