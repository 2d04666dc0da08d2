"""The figures of `chunk-trl eval`: their table, and their record beside the weights that they were measured on."""

import hashlib
from pathlib import Path
from typing import Any

from chunk_trl.model_folder import files, shards

FORMAT_VERSION = 1
HEADER = ("Figure", "Tuned", "Base", "Difference", "95% interval", "Tuned is")
_RECORD = ".eval.json"
# Name -> its title, its format, and whether more is better.
_FIGURES = {
    "loss": ("loss", ".3f", False),
    "loss_per_byte": ("loss per byte", ".3f", False),
    "exact_match": ("exact match", ".1%", True),
    "token_f1": ("token F1", ".1%", True),
    "final_answer_match": ("final answer", ".1%", True),
    "valid_json": ("valid JSON", ".1%", True),
    "tool_call_valid": ("valid tool call", ".1%", True),
    "tool_name_match": ("right function", ".1%", True),
    "tool_arguments_match": ("right arguments", ".1%", True),
    "stopped": ("stopped by itself", ".1%", True),
    "preference_accuracy": ("preference accuracy", ".1%", True),
    "general_perplexity": ("perplexity on general text", ".2f", False),
}


def table(figures: dict[str, Any]) -> list[tuple[str, ...]]:
    """The rows under `HEADER`. A difference counts as better or worse only if its interval leaves out 0."""
    rows: list[tuple[str, ...]] = []
    for name, (title, form, more_is_better) in _FIGURES.items():
        if (tuned := figures["tuned"].get(name)) is None:
            continue
        base, interval, verdict = figures["base"][name], figures["intervals"][name], "not shown to differ"
        if interval and (interval[0] > 0 or interval[1] < 0):
            verdict = "better" if (interval[0] > 0) == more_is_better else "worse"
        ends = " to ".join(f"{end:+{form}}" for end in interval) if interval else "too little data"
        rows.append((title, f"{tuned:{form}}", f"{base:{form}}", f"{tuned - base:+{form}}", ends, verdict))
    return rows


def method(figures: dict[str, Any]) -> str:
    """What the table was measured on."""
    trained = figures.get("trained_rows")  # None where the model has no record of its rows
    rows = f"{figures['rows']:,} {'held-out ' * (trained == 0)}row{'s' * (figures['rows'] != 1)}"
    sentences = [f"{rows}."]
    if figures["tuned"]["stopped"] is not None:
        sentences = [f"{rows}, answered greedily in at most {figures['max_new_tokens']:,} tokens."]
    if trained is None:
        sentences.append("Whether the model was trained on them is not known.")
    elif trained:
        sentences.append(f"The model was trained on {trained:,} of them, so these figures flatter it.")
    if "general_tokens" in figures:
        sentences.append(f"The general text has {figures['general_tokens']:,} tokens.")
    if "undesirable_rows" in figures:
        sentences.append(
            f"Set against {figures['undesirable_rows']:,} undesirable answers, training favoured the desirable one in "
            f"{figures['reward_accuracy']:.1%} of the comparisons."
        )
    elif "reward_accuracy" in figures:
        sentences.append(f"Training favoured the chosen answer in {figures['reward_accuracy']:.1%} of the pairs.")
    return " ".join(sentences)


def weights_digest(folder: Path) -> str:
    adapter = (files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS, "adapter_model.bin")
    whole = hashlib.sha256()
    for path in map(folder.joinpath, adapter if files.is_adapter(folder) else shards.weight_files(folder)):
        if path.is_file():
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def keep_for_card(folder: Path, figures: dict[str, Any], weights: str, base: str | None) -> None:
    """`base` is how the card may name the model compared with: None for the run's own base."""
    files.write_json(folder / _RECORD, {**figures, "weights": weights, "compared_with": base})


def figures_for_card(folder: Path) -> dict[str, Any] | None:
    """The last evaluation's figures, unless the weights have changed since."""
    if not (folder / _RECORD).is_file():
        return None
    record = files.read_json(folder / _RECORD)
    if record.get("format_version") == FORMAT_VERSION and record.get("weights") == weights_digest(folder):
        return record
    print("The weights have changed since `chunk-trl eval` ran, so its figures stay out of the card.")
    return None
