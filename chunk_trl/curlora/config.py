"""The settings of a CURLoRA adapter."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import PeftConfig

from chunk_trl.curlora.readme import add_loading_note
from chunk_trl.curlora.registration import CURLORA
from chunk_trl.errors import InputError

FORMAT_VERSION = 1
DEFAULT_RANK = 128
LEARNING_RATE = 2.5e-4


@dataclass
class CURLoRAConfig(PeftConfig):
    """CURLoRA (Fawi, 2024): each targeted weight W becomes W + alpha·C·U·R, and only the square matrix U trains.

    C comes from r columns of W and R from r rows. Both are saved with the adapter.

    Example:
        >>> config = CURLoRAConfig(task_type="CAUSAL_LM")
        >>> model = peft.get_peft_model(base, config)
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=config.default_learning_rate)
    """

    r: int | None = field(
        default=None, metadata={"help": f"Columns and rows drawn. Unset: {DEFAULT_RANK}, or fewer in a smaller layer."}
    )
    alpha: float = field(default=1.0, metadata={"help": "Multiplies the update. Unlike LoRA's, not divided by r."})
    target_modules: set[str] | list[str] | str | None = field(
        default="all-linear",
        metadata={"help": "Names, a regular expression, or 'all-linear': the language model's layers and experts."},
    )
    exclude_modules: set[str] | list[str] | str | None = field(
        default=None, metadata={"help": "Layer names, or a regular expression, to leave out."}
    )
    dropout: float = field(default=0.0, metadata={"help": "Dropout on the adapter's input."})
    seed: int = field(default=0, metadata={"help": "Decides, with a layer's name, which columns and rows are drawn."})
    orthonormal: bool = field(
        default=True,
        metadata={"help": "Make C and R orthonormal and scale them to W. False is the paper's form: used as drawn."},
    )
    shrink_rank: bool = field(
        default=False, metadata={"help": "Lower r to fit a small layer instead of refusing. True when r is unset."}
    )
    modules_to_save: list[str] | None = field(
        default=None, metadata={"help": "Modules to train in full and save with the adapter, such as a new head."}
    )
    trainable_token_indices: list[int] | dict[str, list[int]] | None = field(
        default=None, metadata={"help": "Tokens whose embeddings train too, as in LoraConfig."}
    )
    fan_in_fan_out: bool = field(
        default=False, metadata={"help": "Filled in for you: whether the base stores its weights transposed (Conv1D)."}
    )
    format_version: int = field(default=FORMAT_VERSION, metadata={"help": "The version of the saved adapter's format."})
    init_weights: bool = field(
        default=True, metadata={"help": "Start U at zero, so that the model is unchanged. False is for tests."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = CURLORA
        if self.format_version != FORMAT_VERSION:
            raise InputError(
                f"This CURLoRA adapter has format_version {self.format_version!r}, and this chunk-trl reads "
                f"version {FORMAT_VERSION}; upgrade chunk-trl."
            )
        if self.r is None:
            self.r, self.shrink_rank = DEFAULT_RANK, True
        self._require("r", _is_int(self.r) and self.r > 0, "a whole number of at least 1")
        self._require("alpha", _is_number(self.alpha) and 0 < self.alpha < math.inf, "a number above 0")
        self._require("dropout", _is_number(self.dropout) and 0 <= self.dropout < 1, "at least 0 and below 1")
        self._require("seed", _is_int(self.seed), "a whole number")
        self._require("orthonormal", isinstance(self.orthonormal, bool), "True or False")
        self._require("init_weights", isinstance(self.init_weights, bool), "True or False")
        self._require("modules_to_save", not isinstance(self.modules_to_save, str), "a list of names")
        # A command line gives the shorthand as a list of one.
        if self.target_modules in (None, ["all-linear"]):
            self.target_modules = "all-linear"
        self._require("target_modules", bool(self.target_modules), "layer names, a regular expression or 'all-linear'")
        self.target_modules = _names_or_pattern("target_modules", self.target_modules)
        self.exclude_modules = _names_or_pattern("exclude_modules", self.exclude_modules)

    @property
    def default_learning_rate(self) -> float:
        """The AdamW rate that suits every rank. It offsets alpha, since under Adam only their product counts."""
        return LEARNING_RATE / self.alpha

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        add_loading_note(Path(save_directory))

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"CURLoRA's {name} is {getattr(self, name)!r}; it must be {expected}.")


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return _is_int(value) or isinstance(value, float)


def _names_or_pattern(name: str, value: set[str] | list[str] | str | None) -> set[str] | str | None:
    if not isinstance(value, str):
        return None if value is None else set(value)
    try:
        re.compile(value)
    except re.error as error:
        raise InputError(
            f"CURLoRA's {name} {value!r} is not a valid regular expression ({error}); fix it, or give a list of names."
        ) from None
    return value
