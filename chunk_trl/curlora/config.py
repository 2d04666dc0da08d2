"""The settings of a CURLoRA adapter, the README that is saved with it, and its place in PEFT's registry."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftType
from peft.utils import register_peft_method

from chunk_trl.errors import InputError
from chunk_trl.flag import flag

FORMAT_VERSION = 1
DEFAULT_RANK = 128
LEARNING_RATE = 2.5e-4
HEADING = "## Loading this CURLoRA adapter"
NOTE = f"""{HEADING}

PEFT alone does not know this method, and stops with `KeyError: 'CURLORA'`. Install chunk-trl and import it first:

```python
import chunk_trl  # registers CURLoRA with PEFT
from peft import PeftModel

model = PeftModel.from_pretrained(base_model, "ADAPTER_DIR")
```

To use it without chunk-trl (stock PEFT, vLLM, llama.cpp), convert it once:

```bash
chunk-trl merge ADAPTER_DIR OUT_DIR --as_lora   # a plain LoRA adapter with the same outputs
chunk-trl merge ADAPTER_DIR OUT_DIR             # a plain model
```
"""


@dataclass
class CURLoRAConfig(PeftConfig):
    """CURLoRA (Fawi, 2024): each targeted weight W becomes W + alpha·C·U·R, and only the square matrix U trains.

    C comes from r columns of W and R from r rows. Both are saved with the adapter.

    Example:
        >>> config = CURLoRAConfig(task_type="CAUSAL_LM")
        >>> model = peft.get_peft_model(base, config)
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=config.default_learning_rate)
    """

    r: int | None = flag(f"Columns and rows drawn. Unset: {DEFAULT_RANK}, or fewer in a smaller layer.")
    alpha: float = flag("Multiplies the update. Unlike LoRA's, not divided by r.", 1.0)
    target_modules: set[str] | list[str] | str | None = flag(
        "Names, a regular expression, or 'all-linear': the language model's layers and experts.", "all-linear"
    )
    exclude_modules: set[str] | list[str] | str | None = flag("Layer names, or a regular expression, to leave out.")
    dropout: float = flag("Dropout on the adapter's input.", 0.0)
    seed: int = flag("Decides, with a layer's name, which columns and rows are drawn.", 0)
    orthonormal: bool = flag(
        "Make C and R orthonormal and scale them to W. False is the paper's form: used as drawn.", True
    )
    shrink_rank: bool = flag("Lower r to fit a small layer instead of refusing. True when r is unset.", False)
    modules_to_save: list[str] | None = flag("Modules to train in full and save with the adapter, such as a new head.")
    trainable_token_indices: list[int] | dict[str, list[int]] | None = flag(
        "Tokens whose embeddings train too, as in LoraConfig."
    )
    fan_in_fan_out: bool = flag("Filled in for you: whether the base stores its weights transposed (Conv1D).", False)
    format_version: int = flag("The version of the saved adapter's format.", FORMAT_VERSION)
    init_weights: bool = flag("Start U at zero, so that the model is unchanged. False is for tests.", True)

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


def add_loading_note(folder: Path) -> None:
    """Put the note into the folder's README.md, once, above its first section. The rest is kept."""
    path = folder / "README.md"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if HEADING in text:
        return
    # PEFT's card is a long empty form, at whose end nobody would find the note.
    top, mark, sections = text.partition("\n## ")
    if "```" in top:  # the mark may be a comment in a code block
        top, mark, sections = text, "", ""
    path.write_text(f"{top.rstrip()}\n\n{NOTE}{mark}{sections}".lstrip(), encoding="utf-8")


def _extend_enum(name: str) -> PeftType:
    """PEFT registers only members of this closed enum. One is added as `EnumType` does: there is no public call."""
    enum: Any = PeftType
    if name not in enum.__members__:
        member: Any = str.__new__(enum, name)
        member._name_ = member._value_ = name
        member._sort_order_ = len(enum)
        member.__objclass__ = enum
        type.__setattr__(enum, name, member)
        enum._member_names_.append(name)
        enum._member_map_[name] = enum._value2member_map_[name] = member
    return enum[name]


CURLORA = _extend_enum("CURLORA")


def register(config_cls: type, model_cls: type) -> None:
    if PEFT_TYPE_TO_CONFIG_MAPPING.get(CURLORA) is not config_cls:
        register_peft_method(name="curlora", config_cls=config_cls, model_cls=model_cls)
