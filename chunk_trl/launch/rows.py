"""A recipe's data, and what an unset `--max_length` comes to."""

from collections.abc import Callable
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase

from chunk_trl.data import PreparedData
from chunk_trl.data.image_batches import vision_of
from chunk_trl.data.row_limit import USUAL_LENGTH, RowLimit
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.source import MODEL_FLAG, Source, hub_options
from chunk_trl.model_folder.files import PROCESSOR, is_adapter
from chunk_trl.model_folder.source import loading
from chunk_trl.models.new_tokens import new_tokens
from chunk_trl.models.own_class import context_length
from chunk_trl.models.vision import Vision, takes_images
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.trace import TraceError
from chunk_trl.trainers.checkpoints.files import saved_run, saved_settings
from chunk_trl.trainers.images import require_suited


def read_rows(
    flags: Flags,
    prepare: Callable[..., PreparedData],
    tokenizer: PreTrainedTokenizerBase,
    settings: dict[str, Any],
    *,
    plan: Callable[[Dataset], Choice] | None = None,
    checkpoint: Path | None = None,
) -> PreparedData:
    """Call `prepare`. If it takes a `row_limit`, an unset `--max_length` keeps the rows whole, and is set to fit them.

    `plan` chooses how to train on some rows; without it, memory sets no limit. A run that goes on from `checkpoint`
    keeps that one's limit, or cuts its rows if that one did.
    """
    args = flags.training
    # The settings have another length if the recipe has set one, and none if packing carries long rows over.
    is_unset = "max_length" not in flags.given and settings["max_length"] == USUAL_LENGTH
    resumed = saved_settings(checkpoint).get("row_limit") if checkpoint else None
    if is_unset and checkpoint and not resumed and (run := saved_run(checkpoint)):
        args.max_length = run["settings"]["max_length"]
        settings = settings | {"max_length": args.max_length}

    def fits(rows: Dataset, length: int) -> bool:
        args.max_length = length
        with suppress(TraceError):
            # Where weights are sharded, the plan is only an estimate.
            if plan and not (choice := plan(rows)).machine.sharded:
                return choice.has_room
        return True

    if "load_vision" in signature(prepare).parameters:
        settings = settings | {"load_vision": _vision_loader(flags)}
    if is_unset and "row_limit" in signature(prepare).parameters and (resumed or not checkpoint):
        limit = RowLimit(_positions(flags), fits, resumed)
        data = prepare(flags.data, tokenizer, mixture=flags.mixture, row_limit=limit, **settings)
        args.max_length = args.row_limit = data.inspection.max_length
    else:
        data = prepare(flags.data, tokenizer, mixture=flags.mixture, **settings)
    for name in sorted(flags.given.keys() & {"max_pixels", "train_towers"}) if not vision_of(data.train) else ():
        data.inspection.warnings.append(f"--{name} is not used, since no row has an image.")
    if added := len(new_tokens(tokenizer)):
        data.inspection.notes.append(f"The vocabulary grows by {added:,} to {len(tokenizer):,} tokens.")
    if is_adapter(start := Path(str(flags.model.model_name_or_path)).expanduser()):
        data.trained_rows.add_saved(start)  # The trainer knows only the adapter's base.
    return data


def _vision_loader(flags: Flags) -> Callable[[], Vision] | None:
    """None for a model that takes no images. The processor is loaded only once a row has one."""
    try:
        source = Source(flags)
        config = source.config()
    except InputError:  # as for its positions
        return None

    def load() -> Vision:
        require_suited(flags.training, config, flags.model.attn_implementation, adapter_config(flags))
        has_own = any(map(source.named.file, PROCESSOR))
        name, options = (source.named.name, hub_options(flags)) if has_own else (source.name, source.options)
        with loading(name, f"The processor of {MODEL_FLAG}"):
            vision = Vision.load(name, **options)
        if most := getattr(flags.training, "max_pixels", None):
            vision.limit_pixels(most)
        return vision

    return load if takes_images(config) else None


def _positions(flags: Flags) -> int | None:
    try:
        source = Source(flags)
        config = source.config()
    except InputError:  # `inspect` takes a tokenizer alone, and a run is told when the model loads.
        return None
    new_adapter: PeftConfig | None = adapter_config(flags)
    virtual = (vars(new_adapter) if new_adapter else source.adapter or {}).get("num_virtual_tokens") or 0
    config.update(flags.training.model_init_kwargs or {})
    positions = context_length(config)
    return positions and positions - virtual
