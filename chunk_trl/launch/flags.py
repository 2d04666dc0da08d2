"""The flags that every recipe takes, their defaults, and the checks that need no model or data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import TrainingArguments
from trl import DatasetMixtureConfig, ModelConfig

from chunk_trl.data.arguments import DataArguments
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.hub.upload import OLD_EXPORTS
from chunk_trl.launch.device import find_device
from chunk_trl.launch.parser import Given
from chunk_trl.launch.parser.strict import StrictParser
from chunk_trl.models.precision import choose_precision


@dataclass
class ModelArguments(ModelConfig):
    """TRL's `ModelConfig` for any PEFT method. Unset sizes stay `None`, so that the method's own default applies."""

    dtype: str | None = flag(
        "The weights' type. Unset: float32 on a CPU, bfloat16 on a GPU that has it. auto: as stored.",
        choices=["auto", "bfloat16", "float16", "float32"],
    )
    peft_type: str | None = flag(
        "Train an adapter instead: curlora, lora or another PEFT method. Others are adalora, ia3, p_tuning, "
        "prefix_tuning and prompt_tuning."
    )
    peft_kwargs: dict[str, Any] | None = flag("More fields of the method's PEFT config, as a JSON object.")
    lora_r: int | None = flag("The adapter's rank. Unset: the method's own default.")
    lora_alpha: float | None = flag("The adapter's scale. Unset: the method's own default.")
    lora_dropout: float | None = flag("Dropout on the adapter's input. Unset: the method's own default.")
    add_tokens: list[str] | None = flag("Words or markup to make single tokens of, or a file with one on each line.")
    add_special_tokens: list[str] | None = flag("Like --add_tokens, for markers that decoding can skip.")
    freeze_layers: list[str] | None = flag(
        "Layers that do not train: numbers from 0, ranges such as 0-3, embeddings, or module names."
    )


@dataclass
class RunArguments:
    overwrite_output_dir: bool = flag("Replace the run that output_dir already holds.", False)
    gpu_memory: str | None = flag("Plan for this much memory on each GPU, such as 24GiB. Unset: the card's own.")
    host_memory: str | None = flag("Plan for this much RAM, such as 32GiB. Unset: this machine's.")
    hub_old_exports: str | None = flag(
        "What becomes of GGUF and ONNX files and Modelfiles that someone else put in the repo.", choices=OLD_EXPORTS
    )


@dataclass(frozen=True)
class HubTarget:
    """Where `--push_to_hub` sends the finished model."""

    repo_id: str
    private: bool | None
    revision: str | None
    old_exports: str | None
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class Flags:
    """A parsed command line. `given` holds only what the user set, as a flag or in YAML.

    Only `training`, the trainer's arguments, changes afterwards: it takes the plan's choices and a recipe's changes.
    """

    data: DataArguments
    mixture: DatasetMixtureConfig
    model: ModelArguments
    training: TrainingArguments
    run: RunArguments
    hub: HubTarget | None
    extra: Any
    given: Mapping[str, Any]

    @property
    def trains(self) -> bool:
        """False with `--do_train false`, which only scores the model."""
        return self.given.get("do_train") is not False

    @property
    def dtype(self) -> str:
        """The type to load the weights in: the flag's, unless the plan or a checkpoint chose another."""
        return getattr(self.training, "weights_dtype", None) or str(self.model.dtype)


_POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "max_length"),
    *("learning_rate", "lora_r", "lora_alpha", "adam_epsilon", "dataset_num_proc", "max_pixels"),
    *("max_train_samples", "max_eval_samples", "max_predict_samples", "max_source_length", "max_target_length"),
    *("max_answer_length", "generation_num_beams", "generation_max_length"),
)
_NOT_NEGATIVE = (
    *("weight_decay", "max_grad_norm", "warmup_steps", "logging_steps", "eval_steps", "save_steps"),
    *("save_total_limit", "dataloader_num_workers", "num_train_epochs", "seed", "data_seed", "doc_stride"),
)
_FRACTIONS = ("adam_beta1", "adam_beta2", "lora_dropout", "label_smoothing_factor")


def parse_flags(
    config_class: type[TrainingArguments], argv: Given, *, prog: str | None = None, extra: type | None = None
) -> Flags:
    """Parse and check a recipe's flags.

    Args:
        config_class: the trainer's arguments, whose fields are flags.
        argv: the words of a command line, or a mapping of the same flags to Python values.
        prog: the program's name, for `--help` and for errors.
        extra: a dataclass of further flags, returned filled in as `Flags.extra`.

    Example:
        flags = parse_flags(ChunkSFTConfig, sys.argv[1:], extra=MyFlags)
    """
    classes = [ModelArguments, DataArguments, RunArguments, *filter(None, [extra]), config_class, DatasetMixtureConfig]
    given = StrictParser(classes, prog).read(argv)
    _check_ranges(given)
    _check_stages(given)
    if not given.get("model_name_or_path"):
        raise InputError("--model_name_or_path is missing. Give a model's folder or its Hub id.")

    # The trainer must see neither: it would create a public repo at once, upload unchecked, and pickle the token.
    token, push = given.pop("hub_token", None), given.pop("push_to_hub", False)
    device = find_device(given)
    values = {**_defaults(given), **given, **choose_precision(device, given), "use_cpu": device == "cpu"}

    def build(cls: type) -> Any:
        try:
            return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})
        except InputError:
            raise
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise InputError(f"the flags were refused: {' '.join(str(error).split())}") from error

    return Flags(
        data=build(DataArguments),
        mixture=build(DatasetMixtureConfig),
        model=build(ModelArguments),
        training=build(config_class),
        run=build(RunArguments),
        hub=_hub_target(values, token) if push else None,
        extra=build(extra) if extra else None,
        given=given,
    )


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Where a recipe's defaults differ from TRL's."""
    defaults: dict[str, Any] = {
        "logging_steps": 0.005,  # a share of the run: every step of a short one, 200 points of a long one
        "logging_nan_inf_filter": False,  # the filter logs a NaN loss as a healthy one
        "include_num_input_tokens_seen": "non_padding",
        "replay_share": "auto",
    }
    if not given.keys() & {"save_strategy", "save_steps"}:
        defaults["save_total_limit"] = 2
    if str(given.get("peft_type")).lower() == "prefix_tuning" and "gradient_checkpointing" not in given:
        defaults["activation_checkpointing"] = False  # the prefix is a key-value cache, which checkpointing drops
    if given.get("do_eval") is False:
        defaults["test_split_size"] = 0
    if given.get("predict_dataset_name"):
        defaults["do_predict"] = True
    if given.get("eval_steps"):
        defaults["eval_strategy"] = "steps"
    elif given.get("eval_strategy") == "steps":
        defaults["eval_steps"] = given.get("logging_steps", 0.1)
    if "per_device_train_batch_size" in given:
        # Whoever lowered the batch size to fit in memory should not run out of it while evaluating.
        defaults["per_device_eval_batch_size"] = min(8, given["per_device_train_batch_size"])
    return defaults


def _check_ranges(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if not isinstance(value, int | float):
            continue
        if name in _POSITIVE and not 0 < value < math.inf:
            raise InputError(f"--{name} must be above 0, not {value:g}.")
        if name in _NOT_NEGATIVE and not value >= 0:
            raise InputError(f"--{name} must be 0 or more, not {value:g}.")
        if name in _FRACTIONS and not 0 <= value < 1:
            raise InputError(f"--{name} must be at least 0 and below 1, not {value:g}.")
    steps = given.get("max_steps", -1)
    if steps == 0 or (steps < 0 and given.get("num_train_epochs") == 0):
        name = "max_steps" if steps == 0 else "num_train_epochs"
        raise InputError(f"--{name} 0 leaves nothing to train. Give a number above 0.")
    if given.get("output_dir") == "":
        raise InputError("--output_dir is empty. Name the folder that the model should be saved in.")


def _check_stages(given: dict[str, Any]) -> None:
    """A recipe trains and evaluates unless told not to. Refuse what needs a stage that is turned off."""
    best = [name for name in ("early_stopping_patience", "load_best_model_at_end") if given.get(name)]
    if best and given.get("eval_strategy") == "no":
        raise InputError(f"--{best[0]} needs held-out checks during the run, but --eval_strategy is no. Keep one.")
    if best and given.get("load_best_model_at_end") is False:
        raise InputError(f"--{best[0]} keeps the best model, but --load_best_model_at_end is false. Keep one.")
    if given.get("do_eval") is False:
        wants = [name for name in ("eval_dataset_name", "eval_steps", *best) if given.get(name)]
        if given.get("eval_strategy", "no") != "no":
            wants.append("eval_strategy")
        if wants:
            raise InputError(f"--{wants[0]} needs evaluation, but --do_eval is false. Keep one.")
    if given.get("do_train") is False:
        if given.get("do_eval") is False and not given.get("do_predict"):
            raise InputError("--do_train and --do_eval are false, and --do_predict is not set: nothing is left to do.")
        if given.get("push_to_hub"):
            raise InputError("--do_train false saves no model to push. To upload a folder, run `chunk-trl push`.")


def _hub_target(values: dict[str, Any], token: str | None) -> HubTarget:
    repo_id = values.get("hub_model_id")
    if not repo_id:
        example = Path(values.get("output_dir") or "my-model").name
        raise InputError(f"--push_to_hub needs --hub_model_id, such as --hub_model_id your-name/{example}.")
    private, revision = values.get("hub_private_repo"), values.get("hub_revision")
    return HubTarget(repo_id, private, revision, values.get("hub_old_exports"), token)
