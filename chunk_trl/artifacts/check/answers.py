"""Judge how the model reads and answers: its tokenizer, its template, how it stops, and its samples."""

import re
from typing import Any

from chunk_trl.artifacts.check.findings import NOT_LOADED, Finding, Record, Seen, some
from chunk_trl.artifacts.fingerprint.probe import as_list

_LOOP_TOKENS = 24
_LOOP_REPEATS = 3
_LONGEST_FORCED = {"min_new_tokens": 8, "min_length": 32}  # the second counts the prompt too
# How distinct a stop token's row must be: if it is known that training left the head alone, and otherwise.
_UNTRAINED = {True: 0.02, False: 1e-4}


def judge_tokenizer(seen: Seen, fingerprint: Record, *, present: bool) -> Finding:
    copy = "Copy the tokenizer's files from the run's output."
    if not present or "tokenizer" not in seen:
        detail = seen["errors"]["tokenizer"] if present else "the folder has no tokenizer"
        return Finding("tokenizer", "fail", detail, f"The tokenizer was not saved, or not whole. {copy}")
    tokenizer = seen["tokenizer"]
    # Since its second version a fingerprint has encoded special tokens, and so knows how training treated them.
    as_trained = fingerprint and fingerprint["configs"] and tokenizer["encoded"] == fingerprint["tokenizer"]["encoded"]
    if tokenizer["splits_special_tokens"] and not as_trained and (fingerprint or tokenizer["template"]):
        cause = "Set split_special_tokens to false in tokenizer_config.json."
        return Finding("tokenizer", "fail", "it spells out special tokens as ordinary text", cause)
    if fingerprint and any(tokenizer[part] != fingerprint["tokenizer"][part] for part in ("vocabulary", "encoded")):
        cause = f"It is another model's tokenizer, or lacks tokens that training added. {copy}"
        return Finding("tokenizer", "fail", "it does not encode as the tokenizer of training did", cause)
    if "weights" not in seen:
        return Finding("tokenizer", "skip", NOT_LOADED)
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
    if lost := seen["template"]["lost"]:
        detail = f"training had {' and '.join(lost)}, which the chat template leaves out"
        return Finding("template", "fail", detail, f"The base's template replaced the extended one; {copy}")
    if trained and trained not in (found, *seen["template"]["equals"]):
        cause = f"The base's template, or an edited one, replaced it; {copy}"
        return Finding("template", "fail", "the chat template is not the one of training", cause)
    if found:
        features = fingerprint["tokenizer"].get("chat_features", []) if fingerprint else []
        also = " and ".join(feature for feature in ("tools", "reasoning") if feature in features)
        return Finding(
            "template",
            "pass",
            "it renders" + (f", with {also} too" if also else "") + ("; the same as in training" if trained else ""),
        )
    if fingerprint:
        return Finding("template", "pass", "none, as in training")
    return Finding(
        "template", "skip", "there is none, and without a fingerprint it is unknown whether training had one"
    )


def _forbids_stopping(configs: dict[str, Any], taught: list[int], fingerprint: Record) -> str | None:
    """The setting of the generation config that keeps an answer from ending where it should."""
    settings = configs["generation"]
    biased = settings.get("sequence_bias") or []
    for name, sequences in {
        "suppress_tokens": [[token] for token in settings.get("suppress_tokens") or ()],
        # transformers leaves a stop token out of bad_words_ids, so that setting cannot do this.
        "sequence_bias": [entry[0] for entry in biased if isinstance(entry, list) and entry[1] < -10],
    }.items():
        if any([token] in sequences for token in taught):
            return name
    trained = fingerprint and fingerprint["configs"]
    for name, longest in _LONGEST_FORCED.items():
        # Summarizers are published, and scored, with a least length.
        meant = configs["model"].get("is_encoder_decoder") and (
            not trained or trained["generation"].get(name) == settings.get(name)
        )
        if (settings.get(name) or 0) > longest and not meant:
            return name
    return None


def judge_stop(seen: Seen, fingerprint: Record) -> Finding:
    def failure(detail: str, cause: str) -> Finding:
        return Finding("stop token", "fail", detail, cause)

    if "stopping" not in seen:
        return Finding("stop token", "skip", "the model, tokenizer or template did not load")
    stopping, stops, configs = seen["stopping"], seen["weights"]["stops_on"], seen["weights"]["configs"]
    if not (taught := stopping["taught"]):
        return Finding("stop token", "skip", "the tokenizer has no end token")
    recorded = fingerprint and fingerprint["tokenizer"]["stop_token_ids"]
    source = "training taught" if recorded else "ends an answer for the tokenizer"
    if absent := [token for token in taught if token not in stops]:
        cause = f"The generation config is the base's, so answers run on; add {absent[0]} to its eos_token_id."
        return failure(f"generation stops on {stops}, not on {absent[0]}, which {source}", cause)
    if name := _forbids_stopping(configs, taught, fingerprint):
        cause = f"Answers run on past their end; remove {name} from generation_config.json."
        return failure(f"{name} is {configs['generation'][name]}, which keeps an answer from ending", cause)
    trained = (
        as_list(fingerprint["configs"]["generation"].get("eos_token_id"))
        if fingerprint and fingerprint["configs"]
        else stops
    )
    for token, text in stopping["ordinary"]:
        # Some vocabularies hold markers as ordinary tokens, and some models are meant to stop on a newline.
        if token not in trained or (re.search(r"\w", text) and not re.fullmatch(r"\s*(<.+>|\[.+\])", text)):
            cause = (
                f"Answers are cut off wherever it comes; remove {token} from eos_token_id in generation_config.json."
            )
            return failure(f"generation also stops on {token}, the ordinary text {text!r}", cause)
    untrained = _UNTRAINED[bool(fingerprint and fingerprint["frozen_head"])]
    distinctness = stopping["distinctness"]
    if distinctness and max(distinctness) < untrained and not any(s["stopped"] for s in seen.get("samples", ())):
        cause = (
            "The base never learnt this token, and training left its row as it was, so the model cannot stop. Train "
            "again with that row among the trained weights, as the recipes do, or start from an instruct model."
        )
        return failure(f"the head's row for {taught[0]}, which {source}, is blank or the same as another", cause)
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
    if "own settings" in seen["errors"]:
        cause = "Greedy decoding works, but the settings in generation_config.json do not; correct them."
        return Finding("generation", "fail", seen["errors"]["own settings"], cause)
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
        return Finding("labels", "skip", f"{some(labels)}; without a fingerprint, those of training are unknown")
    trained = fingerprint["config"].get("id2label", {})
    if labels != [trained.get(str(index)) for index in range(len(trained))]:
        cause = "The config is the base's or an edited one, so predictions get wrong names; restore its id2label."
        return Finding("labels", "fail", f"{some(labels)}; training had {some(list(trained.values()))}", cause)
    return Finding("labels", "pass", f"{some(labels)}; the same as in training")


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
