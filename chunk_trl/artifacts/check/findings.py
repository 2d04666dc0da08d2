"""Judge the weights that the fresh process saw. Each rule gives a row of the table; a failure names its cause."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from chunk_trl.artifacts.fingerprint.distance import NO_UPDATE, Distance, compare, float_base_serves, quantization_gap
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards

Status = Literal["pass", "fail", "warn", "skip"]
Seen = dict[str, Any]
Record = dict[str, Any] | None

NOT_LOADED = "the model did not load"
_NO_FINGERPRINT = f"no {files.FINGERPRINT}: the folder is from another tool, or is a checkpoint"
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


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    cause: str = ""


def some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def judge_files(folder: Path) -> Finding:
    def failure(detail: str, cause: str) -> Finding:
        return Finding("files", "fail", detail.replace(f"{folder}/", ""), cause)

    unfinished = "A save, copy or download did not finish; repeat it."
    if (folder / files.ADAPTER_CONFIG).is_file():
        cause = "It is left from an adapter, and transformers would load that in place of the weights; remove one."
        return failure(f"{files.ADAPTER_CONFIG} lies beside whole weights", cause)
    if (folder / files.WEIGHTS).is_file() and (folder / files.INDEX).is_file():
        cause = f"One is left from an earlier save, and {files.WEIGHTS} wins over the shards; remove the older."
        return failure(f"there are both {files.WEIGHTS} and shards", cause)
    if not (folder / files.CONFIG).is_file() or not files.has_weights(folder):
        return failure(f"there is no {files.CONFIG if files.has_weights(folder) else 'weight file'}", unfinished)
    try:
        names = shards.weight_files(folder)
        if absent := [name for name in names if not (folder / name).is_file()]:
            return failure(f"missing shard: {some(absent)}", unfinished)
        shards.read_checkpoint(folder)
    except InputError as error:
        return failure(str(error).rpartition(";")[0], unfinished)
    if not names:
        return Finding("files", "warn", "the weights are pickles, which are never pushed")
    return Finding("files", "pass", f"{len(names)} safetensors file{'s' * (len(names) > 1)}, whole")


def changed_on_disk(folder: Path, recorded: dict[str, str]) -> dict[str, str]:
    """The tensors whose bytes are not those that were saved. One in another dtype now is left to its summary."""
    found = shards.checksums(folder) if recorded else {}
    return {
        key: "is not as it was saved"
        for key, checksum in recorded.items()
        if found.get(key, checksum) != checksum and found[key].partition(":")[0] == checksum.partition(":")[0]
    }


def judge_keys(seen: Seen, carried: Collection[str] = ()) -> Finding:
    """`carried` names tensors of the base, which are there rightly even if transformers has no use for them."""
    if "weights" not in seen:
        cause = "The config does not describe these weights, or the model needs code that transformers lacks."
        return Finding("keys", "fail", f"{NOT_LOADED}: {seen['errors']['weights']}", cause)
    weights = {**seen["weights"], "unexpected": [key for key in seen["weights"]["unexpected"] if key not in carried]}
    faults = [f"{kind}: {some(weights[kind])}" for kind in ("missing", "unexpected", "mismatched") if weights[kind]]
    if not faults:
        return Finding("keys", "pass", f"{weights['class']} in {weights['dtype']}; none missing or unexpected")
    if any("lora_" in key or "base_layer" in key for key in weights["unexpected"]):
        cause = "The model was saved with its adapter attached but not merged; use `chunk-trl merge` on the adapter."
    elif weights["mismatched"]:
        cause = "The config is of another size of model, or the embedding was resized and vocab_size was not."
    elif any(key.startswith(("module.", "_orig_mod.", "base_model.")) for key in weights["unexpected"]):
        cause = "The model was saved inside a wrapper (DDP, torch.compile or PEFT); unwrap it and save again."
    elif weights["missing"]:
        cause = "A shard or the head was not saved, so transformers fills it with random numbers."
    else:
        cause = "The weights are of another class of model than the config names."
    return Finding("keys", "fail", "; ".join(faults), cause)


def judge_finite(seen: Seen) -> Finding:
    if "weights" not in seen:
        return Finding("finite", "skip", NOT_LOADED)
    if broken := seen["weights"]["not_finite"]:
        cause = "Training diverged, or a cast to float16 overflowed."
        return Finding("finite", "fail", f"NaN or infinity in {some(broken)}", cause)
    return Finding("finite", "pass", f"all {seen['weights']['tensors']} tensors")


def judge_ties(seen: Seen, fingerprint: Record) -> Finding:
    if "weights" not in seen:
        return Finding("tying", "skip", NOT_LOADED)
    equal = seen["weights"]["embeddings_equal"]
    if equal is None:
        return Finding("tying", "pass", "the model has no output embedding")
    if equal and fingerprint and fingerprint["tied"] is False:
        cause = "Untied weights were saved as tied, which drops the head; save with tie_word_embeddings false."
        return Finding("tying", "fail", "the head equals the embedding, and in training it did not", cause)
    if seen["weights"]["config_ties"] and not equal:
        cause = "Untied weights were saved as tied, and other runtimes drop the head; set tie_word_embeddings to false."
        return Finding("tying", "fail", "the config ties the head to the embedding, but they differ", cause)
    return Finding("tying", "pass", f"head and embedding are {'tied' if equal else 'separate'}")


def _likely_cause(distance: Distance, fingerprint: dict[str, Any], merge: Record) -> str:
    adapter, share = fingerprint.get("adapter"), distance.share
    if merge and merge["rounded_away"] > 0.5 and distance.to_trained <= distance.tolerance:
        return f"{merge['dtype']} rounded away {merge['rounded_away']:.0%} of the update; use --dtype float32."
    if share is not None and distance.to_base is not None and distance.update is not None:
        # What is left once the part along the update is taken out: small if only the update's size is wrong.
        aside = math.sqrt(max(distance.to_base**2 - (share * distance.update) ** 2, 0.0))
        if distance.to_base < 0.02 * distance.update:
            lost = "the adapter was not applied" if adapter else "the weights were saved before training"
            return f"This is the base model: {lost}, or the dtype rounded the update away."
        if adapter and share < 0.2 and distance.to_base <= distance.tolerance:
            return "None of the update is there: the adapter was not applied, or CURLoRA's U met other C and R."
        if share > 1.4 and aside < share * distance.update:
            return f"It carries {share:.1f} times the update: the adapter was applied twice, or at a wrong scale."
        if 0.2 < share < 0.9 and aside < 0.5 * share * distance.update:
            return f"It carries {share:.0%} of the update: the scale is wrong, or some layers were left out."
    if not adapter:
        return "These are not the weights that trained: another checkpoint or run, or a changed config."
    if fingerprint["quantization"] and fingerprint["unquantized"] is None:
        return "The base is not the quantized one that trained, and the difference hides the update; merge into that."
    return "Another update was applied: CURLoRA's U with other C and R, another checkpoint, or another base."


def judge_fingerprint(seen: Seen, fingerprint: Record, merge: Record) -> list[Finding]:
    """Two rows: whether the model reproduces the trained one, and whether it is nearer to that than to the base."""
    if fingerprint is None or "weights" not in seen:
        reason = _NO_FINGERPRINT if fingerprint is None else NOT_LOADED
        update = Finding("update", "skip", reason)
        if (merge or {}).get("changes_weights") is False:
            update = Finding("update", "fail", "the adapter changes no weight", "It was saved before training.")
        return [Finding("fingerprint", "skip", reason), update]
    if "scores" not in seen or not all(map(math.isfinite, seen["scores"])):
        detail = seen["errors"].get("scores", "the model's outputs are not finite")
        cause = "The weights are broken, or are not of the model that trained: tokens that it had may be missing."
        return [Finding("fingerprint", "fail", detail, cause), Finding("update", "skip", "the probes did not run")]
    weights = seen["weights"]
    distance = compare(
        seen["scores"], fingerprint, weights["dtype"], quantized=weights["quantized"], experts=weights["experts"]
    )
    cause = _likely_cause(distance, fingerprint, merge)

    def row(name: str, passed: bool, detail: str, cause: str) -> Finding:
        return Finding(name, "pass", detail) if passed else Finding(name, "fail", detail, cause)

    detail = f"{distance.to_trained:.2g} nats from the trained model; {distance.tolerance:.2g} allowed"
    rows = [row("fingerprint", distance.to_trained <= distance.tolerance, detail, cause)]
    if rows[0].status == "pass" and (changed := [f"{name} {how}" for name, how in seen["changed"].items()]):
        damage = (
            "The weights were damaged or edited after training, where the probes do not reach; save or merge again."
        )
        rows = [Finding("fingerprint", "fail", some(changed), damage)]
    if distance.update is None or distance.share is None:
        rows.append(Finding("update", "skip", "the base was never probed, as in a run that was resumed"))
    elif distance.update < NO_UPDATE:
        cause = "Training changed nothing: the learning rate was 0, or no gradient reached the weights."
        rows.append(Finding("update", "fail", "the trained model answers exactly as its base", cause))
    else:
        # A share above one half is the same as being nearer to the trained model than to the base.
        detail = f"{distance.to_base:.2g} nats from the base; it carries {distance.share:.0%} of the update"
        rows.append(row("update", 0.5 < distance.share < 1.5, detail, cause))
    if not weights["quantized"] and (measured := quantization_gap(fingerprint)):
        rows.append(_judge_quantization(fingerprint, merge, *measured))
    return rows


def judge_image(seen: Seen, fingerprint: Record) -> list[Finding]:
    """For a model that was trained on images: whether it takes the drawn one as it did then."""
    if not (fingerprint and (trained := fingerprint.get("image"))):
        return []
    if "weights" not in seen or "tokenizer" not in seen:
        return [Finding("image", "skip", "not everything loaded")]
    restore = f"copy {files.PROCESSOR[0]} and {files.PROCESSOR[1]} from the run's output."
    if "image" not in seen:
        return [Finding("image", "fail", seen["errors"]["image"], f"The processor is lost or broken; {restore}")]
    found, weights = seen["image"], seen["weights"]
    changed = list(_changes(found["settings"], trained["settings"]))
    if found["prompt_tokens"] != trained["prompt_tokens"]:
        changed.append(f"the prompt has {found['prompt_tokens']:,} tokens, and had {trained['prompt_tokens']:,}")
    if changed:
        return [Finding("image", "fail", some(changed), f"The processor is not the one of training; {restore}")]
    live = {"live": {"trained": trained["trained"], "base": None}, "unquantized": None, "quantized": None}
    record = fingerprint | live | {"columns": trained["columns"]}
    gap = compare(found["scores"], record, weights["dtype"], quantized=weights["quantized"], experts=weights["experts"])
    detail = f"{gap.to_trained:.2g} nats from the trained model after a drawn image; {gap.tolerance:.2g} allowed"
    if gap.to_trained <= gap.tolerance:
        return [Finding("image", "pass", detail)]
    return [Finding("image", "fail", detail, "The tower or the projector is not the one that trained; merge again.")]


def _judge_quantization(fingerprint: dict[str, Any], merge: Record, gap: float, update: float) -> Finding:
    trained = f"the {fingerprint['quantization']} model that trained"
    if (merge or {}).get("base_weights") == "quantized":
        return Finding("quantization", "pass", f"merged into the weights of {trained}")
    detail = f"float weights answer {gap:.2g} nats from {trained}; the update is {update:.2g}"
    if not float_base_serves(fingerprint):
        return Finding("quantization", "warn", detail, "`chunk-trl merge` takes the quantized weights in such a case.")
    return Finding("quantization", "pass", detail + "; the loss is no higher on them" * (gap > update))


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
