"""Judge what the fresh process saw. Each rule gives one row of the check's table, and a failure names its cause."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from chunk_trl.errors import InputError
from chunk_trl.hub.fingerprint.distance import NO_UPDATE, Distance, compare, quantization_gap
from chunk_trl.model_folder import files, shards

Status = Literal["pass", "fail", "warn", "skip"]
Seen = dict[str, Any]
Record = dict[str, Any] | None

_NOT_LOADED = "the model did not load"
_NO_FINGERPRINT = f"no {files.FINGERPRINT}: the folder is from another tool, or is a checkpoint"
_LOOP_TOKENS = 24
_LOOP_REPEATS = 3


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    cause: str = ""


def _some(names: list[str]) -> str:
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
            return failure(f"missing shard: {_some(absent)}", unfinished)
        shards.read_checkpoint(folder)
    except InputError as error:
        return failure(str(error).rpartition(";")[0], unfinished)
    if not names:
        return Finding("files", "warn", "the weights are pickles, which are never pushed")
    return Finding("files", "pass", f"{len(names)} safetensors file{'s' * (len(names) > 1)}, whole")


def judge_keys(seen: Seen) -> Finding:
    if "weights" not in seen:
        cause = "The config does not describe these weights, or the model needs code that transformers lacks."
        return Finding("keys", "fail", f"{_NOT_LOADED}: {seen['errors']['weights']}", cause)
    weights = seen["weights"]
    faults = [f"{kind}: {_some(weights[kind])}" for kind in ("missing", "unexpected", "mismatched") if weights[kind]]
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
        return Finding("finite", "skip", _NOT_LOADED)
    if broken := seen["weights"]["not_finite"]:
        cause = "Training diverged, or a cast to float16 overflowed."
        return Finding("finite", "fail", f"NaN or infinity in {_some(broken)}", cause)
    return Finding("finite", "pass", f"all {seen['weights']['tensors']} tensors")


def judge_ties(seen: Seen, fingerprint: Record) -> Finding:
    if "weights" not in seen:
        return Finding("tying", "skip", _NOT_LOADED)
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
        reason = _NO_FINGERPRINT if fingerprint is None else _NOT_LOADED
        return [Finding("fingerprint", "skip", reason), Finding("update", "skip", reason)]
    if "scores" not in seen or not all(map(math.isfinite, seen["scores"])):
        detail = seen["errors"].get("scores", "the model's outputs are not finite")
        cause = "The weights are broken, or are not of the model that trained: tokens that it had may be missing."
        return [Finding("fingerprint", "fail", detail, cause), Finding("update", "skip", "the probes did not run")]
    weights = seen["weights"]
    distance = compare(seen["scores"], fingerprint, weights["dtype"], quantized=weights["quantized"])
    cause = _likely_cause(distance, fingerprint, merge)

    def row(name: str, passed: bool, detail: str, cause: str) -> Finding:
        return Finding(name, "pass", detail) if passed else Finding(name, "fail", detail, cause)

    detail = f"{distance.to_trained:.2g} nats from the trained model; {distance.tolerance:.2g} allowed"
    rows = [row("fingerprint", distance.to_trained <= distance.tolerance, detail, cause)]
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
        gap, update = measured
        detail = f"float weights answer {gap:.2g} nats from the {fingerprint['quantization']} model that trained"
        rows.append(
            Finding("quantization", "warn" if gap > update else "pass", f"{detail}; the update is {update:.2g}")
        )
    return rows


def judge_tokenizer(seen: Seen, fingerprint: Record, *, present: bool) -> Finding:
    copy = "Copy the tokenizer's files from the run's output."
    if not present or "tokenizer" not in seen:
        detail = seen["errors"]["tokenizer"] if present else "the folder has no tokenizer"
        return Finding("tokenizer", "fail", detail, f"The tokenizer was not saved, or not whole. {copy}")
    tokenizer = seen["tokenizer"]
    if fingerprint and any(tokenizer[part] != fingerprint["tokenizer"][part] for part in ("vocabulary", "encoded")):
        cause = f"It is another model's tokenizer, or lacks tokens that training added. {copy}"
        return Finding("tokenizer", "fail", "it does not encode as the tokenizer of training did", cause)
    if "weights" not in seen:
        return Finding("tokenizer", "skip", _NOT_LOADED)
    rows = seen["weights"]["embedding_rows"]
    detail = f"{tokenizer['size']} tokens for {rows} embedding rows"
    # BART's summarizers were published without a row for the mask token, which only pretraining uses.
    unused = 1 if tokenizer["ends_in_mask"] and seen["weights"]["generates"] else 0
    if tokenizer["size"] - unused > rows:
        cause = "Tokens were added without resizing the embedding, or the tokenizer is another model's."
        return Finding("tokenizer", "fail", detail, cause)
    # Embeddings are padded by hundreds of rows for speed, but not by a tenth of a large vocabulary.
    if fingerprint is None and rows - tokenizer["size"] > max(1024, rows // 10):
        return Finding("tokenizer", "fail", detail, f"The tokenizer is of a model with a smaller vocabulary. {copy}")
    return Finding("tokenizer", "pass", detail + ("; the same as in training" if fingerprint else ""))


def judge_template(seen: Seen, fingerprint: Record) -> Finding:
    if "tokenizer" not in seen:
        return Finding("template", "skip", "the tokenizer did not load")
    found, trained = seen["tokenizer"]["template"], fingerprint and fingerprint["tokenizer"]["template"]
    copy = "copy chat_template.jinja from the run's output."
    if trained and not found:
        return Finding("template", "fail", "training had a chat template, and there is none", f"It was lost; {copy}")
    if "template" not in seen:
        return Finding("template", "fail", seen["errors"]["template"], f"The chat template is broken; {copy}")
    if trained and found != trained:
        cause = f"The base's template, or an edited one, replaced it; {copy}"
        return Finding("template", "fail", "the chat template is not the one of training", cause)
    if found:
        return Finding("template", "pass", "it renders" + ("; the same as in training" if trained else ""))
    if fingerprint:
        return Finding("template", "pass", "none, as in training")
    return Finding(
        "template", "skip", "there is none, and without a fingerprint it is unknown whether training had one"
    )


def judge_stop(seen: Seen, fingerprint: Record) -> Finding:
    if "weights" not in seen or "template" not in seen:
        return Finding("stop token", "skip", "the model, tokenizer or template did not load")
    taught, source = fingerprint and fingerprint["tokenizer"]["stop_token_ids"], "training taught"
    if not taught:
        if (end := seen["template"]["end_of_turn"]) is None:
            return Finding("stop token", "skip", "the tokenizer has no end token")
        taught, source = [end], "ends an answer for the tokenizer"
    stops = seen["weights"]["stops_on"]
    if absent := [token for token in taught if token not in stops]:
        cause = f"The generation config is the base's, so answers run on; add {absent[0]} to its eos_token_id."
        return Finding("stop token", "fail", f"generation stops on {stops}, not on {absent[0]}, which {source}", cause)
    return Finding("stop token", "pass", f"generation stops on {', '.join(map(str, taught))}, which {source}")


def loops(tokens: list[int]) -> bool:
    """Whether the tokens end in one stretch said over and over."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        span = max(period * _LOOP_REPEATS, _LOOP_TOKENS)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False


def judge_samples(seen: Seen) -> Finding:
    if "samples" in seen["errors"]:
        cause = "The generation config is broken, or the template or the model cannot take this prompt."
        return Finding("generation", "fail", seen["errors"]["samples"], cause)
    if "samples" not in seen:
        return Finding("generation", "skip", "not everything loaded")
    samples = seen["samples"]
    if looping := sum(not sample["stopped"] and loops(sample["tokens"]) for sample in samples):
        cause = "Small models do this under greedy decoding; otherwise the rate was too high, or no stop was learnt."
        return Finding("generation", "warn", f"runaway repetition in {looping} of {len(samples)} answers", cause)
    if not any(sample["answer"].strip() for sample in samples):
        return Finding("generation", "warn", "every answer is empty", "Training may have supervised only stop tokens.")
    stopped = sum(sample["stopped"] for sample in samples)
    return Finding("generation", "pass", f"no repetition; {stopped} of {len(samples)} answers ended within the limit")


def judge_labels(labels: list[str], fingerprint: Record) -> Finding:
    if fingerprint is None:
        return Finding("labels", "skip", f"{_some(labels)}; without a fingerprint, those of training are unknown")
    trained = fingerprint["config"].get("id2label", {})
    if labels != [trained.get(str(index)) for index in range(len(trained))]:
        cause = "The config is the base's or an edited one, so predictions get wrong names; restore its id2label."
        return Finding("labels", "fail", f"{_some(labels)}; training had {_some(list(trained.values()))}", cause)
    return Finding("labels", "pass", f"{_some(labels)}; the same as in training")


def judge_predictions(seen: Seen) -> Finding:
    if "samples" in seen["errors"]:
        cause = "The model cannot take this prompt, or the tokenizer gives inputs that it does not know."
        return Finding("prediction", "fail", seen["errors"]["samples"], cause)
    if "samples" not in seen:
        return Finding("prediction", "skip", "the tokenizer did not load, or the model has no known task head")
    return Finding("prediction", "pass", "the model answers text given through its tokenizer")


def judge_answers(seen: Seen, fingerprint: Record) -> list[Finding]:
    """The rows that depend on how the model answers: by generating, or through a task head."""
    if "weights" not in seen or seen["weights"]["generates"]:
        return [judge_template(seen, fingerprint), judge_stop(seen, fingerprint), judge_samples(seen)]
    labels = seen["weights"]["labels"]
    # A reward model is a classifier that reads chats.
    chats = (fingerprint and fingerprint["tokenizer"]["template"]) or seen.get("tokenizer", {}).get("template")
    return [
        *([judge_template(seen, fingerprint)] if chats else []),
        *([judge_labels(labels, fingerprint)] if labels else []),
        judge_predictions(seen),
    ]
