"""How a resumed run differs from its checkpoint's, and with which of the differences it can soundly go on."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from chunk_trl.trainers.checkpoints.record import DEAL_OUT_ROWS, STREAM_WORKERS, RunRecord

# These decide which rows come when, what a row becomes, or what is learned from it. Any other setting may change.
_DEFINE_A_RUN = (
    *("seed", "data_seed", "train_sampling_strategy", "shuffle_dataset", "sortish_sampler", "dataloader_drop_last"),
    *(*DEAL_OUT_ROWS, STREAM_WORKERS),
    *("max_length", "truncation_mode", "packing", "packing_strategy", "document_unit", "eos_token"),
    *("chat_template_kwargs", "completion_only_loss", "assistant_only_loss", "label_smoothing_factor"),
    *("loss_type", "loss_weights", "beta", "label_smoothing", "ld_alpha", "use_weighting", "discopop_tau"),
    *("f_divergence_type", "f_alpha_divergence_coef", "desirable_weight", "undesirable_weight"),
)
# The checkpoint's tensors mean something else under another value of these.
_DEFINE_AN_ADAPTER = ("peft_type", "r", "lora_alpha", "alpha", "use_rslora", "use_dora", "num_virtual_tokens")
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_LENGTH = ("max_steps", "num_train_epochs")
_FRESH_HEAD = ("id2label", "label2id")


@dataclass(frozen=True)
class Difference:
    """`consequence` says what a run that goes on does about it. Without one, going on is not sound."""

    text: str
    consequence: str | None = None


def find_differences(then: RunRecord, now: RunRecord, *, only_added_rows: bool) -> list[Difference]:
    """`only_added_rows`: the data has grown at its end, and every step so far would have met the same rows in it."""
    return [*_settings(then, now), *_batch(then, now), *_model(then, now), *_data(then, now, only_added_rows)]


def _settings(then: RunRecord, now: RunRecord) -> Iterator[Difference]:
    for name, text in _changes(then.settings, now.settings):
        if name in _LENGTH:
            yield Difference(text, "The schedule is now that of a run of the new length")
        elif name not in _BATCH:
            yield Difference(text, None if name in _DEFINE_A_RUN else "The run goes on with the new value")


def _batch(then: RunRecord, now: RunRecord) -> Iterator[Difference]:
    counts = [
        {name: run.settings[name] for name in _BATCH} | {"the number of processes": run.processes}
        for run in (then, now)
    ]
    if not (text := ", and ".join(text for _, text in _changes(*counts))):
        return
    before, after = (run.settings[_BATCH[0]] * run.settings[_BATCH[1]] for run in (then, now))
    if before * then.processes == after * now.processes:
        yield Difference(text, "A step has as many rows as before")
    elif before == after:
        rows = f"A step now has {after * now.processes} rows, not {before * then.processes}"
        yield Difference(text, f"{rows}, and the place in the data is counted anew, so some rows repeat or are skipped")
    else:
        yield Difference(text)


def _model(then: RunRecord, now: RunRecord) -> Iterator[Difference]:
    for name, text in _changes(then.config, now.config):
        yield Difference("the labels differ" if name in _FRESH_HEAD else f"in the model's config, {text}")
    for name, text in _changes(then.adapter or {}, now.adapter or {}):
        consequence = None if name in _DEFINE_AN_ADAPTER else "The adapter's weights are the checkpoint's"
        yield Difference(f"the adapter's {text}", consequence)
    if then.base_form != now.base_form:
        text = f"the base model was held as {then.base_form} and is now held as {now.base_form}"
        yield Difference(text, "Its weights cannot be compared")
    elif then.base != now.base:
        consequence = None if now.adapter else "The checkpoint's own weights replace them"
        yield Difference("the base model has other weights than the run started from", consequence)


def _data(then: RunRecord, now: RunRecord, only_added_rows: bool) -> Iterator[Difference]:
    if then.template != now.template:
        yield Difference("the chat template differs")
    if then.data != now.data:
        count = f" (it had {then.rows or 0:,} rows and now has {now.rows or 0:,})" * (then.rows != now.rows)
        consequence = "The new rows come after the old ones, so the run goes on into them" if only_added_rows else None
        yield Difference(f"the training data differs{count}", consequence)
    if then.held_out != now.held_out:
        yield Difference("the held-out data differs", "The earlier scores do not compare, and leave the log")


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A name that only one side knows came or went with a release."""
    for name in then:
        if name in now and then[name] != now[name] and (before := _shown(then[name])) != (after := _shown(now[name])):
            yield name, f"{name} was {before[:100]} and is now {after[:100]}"


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value, sort_keys=True)
