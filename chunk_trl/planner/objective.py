"""The part of an objective that the planner and the mixin need: its batch, its passes, its rate and its criterion.

A config names its own as `objective_shape`. Those here are of TRL's stock configs, which anyone may mix ours into.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from chunk_trl.criterion import LOSS, Criterion
from chunk_trl.criterion import REWARD as BY_REWARD


@dataclass(frozen=True)
class ObjectiveShape:
    """`columns` names, for each sequence of a tokenized row, the columns that are joined to make it."""

    name: str
    columns: tuple[tuple[str, ...], ...] = (("input_ids",),)
    peft_task: str | None = None
    fused_head: bool = False  # tokens are scored by TRL's head, which never holds all the logits
    labelled: bool = True  # the model is given labels and returns the loss; if not, the trainer takes it from logits
    has_reference: bool = False  # the loss compares with the starting model
    extra_passes: int = 0  # of the model over a batch, without gradients
    full_rank_assist: bool = False  # what `chunk_assist_rank auto` favours
    depth: float | None = None  # with that assist, what `chunk_depth auto` means, if not the usual
    regroups: bool = False  # its rows can be put into other batches with no change to the loss
    shares_prompts: bool = False  # a row's sequences begin alike, and its trainer computes that part once
    fewest_rows: int = 1  # in a batch, for its loss to make sense
    title: str | None = None  # on a model card
    rate_factor: float = 1.0  # the default learning rate, as a multiple of supervised fine-tuning's
    criterion: Criterion = LOSS
    generates: bool = False  # a row is a prompt, which the model answers in up to `max_completion_length` tokens

    @property
    def sequences(self) -> int:
        """In one row."""
        return len(self.columns)

    @property
    def row(self) -> str:
        return "answer" if self.generates else "pair" if self.sequences == 2 else "row"


_TOKENS = ObjectiveShape("", peft_task="CAUSAL_LM", fused_head=True)
_ANSWER_PAIRS = (("prompt_ids", "chosen_ids"), ("prompt_ids", "rejected_ids"))
SFT = replace(_TOKENS, name="sft", title="supervised fine-tuning", full_rank_assist=True, regroups=True)
DPO = replace(
    _TOKENS,
    name="dpo",
    title="DPO",
    shares_prompts=True,
    columns=_ANSWER_PAIRS,
    has_reference=True,
    regroups=True,
    rate_factor=0.1,
)
KTO = replace(
    _TOKENS, name="kto", columns=(("prompt_ids", "completion_ids"),), has_reference=True, extra_passes=1, fewest_rows=2
)
GRPO = replace(
    SFT, name="grpo", title="GRPO", columns=(("prompt_ids",),), generates=True, criterion=BY_REWARD, rate_factor=0.3
)
DISTILL = replace(
    GRPO,
    name="distill",
    title="on-policy distillation",
    regroups=False,
    depth=1.0,  # generation and the teacher take most of a step, so a whole backward pass adds little
    criterion=replace(LOSS, beside=BY_REWARD.beside),
)
REWARD = ObjectiveShape("reward", (("chosen_ids",), ("rejected_ids",)), peft_task="SEQ_CLS", labelled=False)
OTHER = ObjectiveShape("other")  # the task recipes, and any trainer that is not known: the model's own loss

# By the name of the arguments' class, so that no trainer has to be imported to be recognised.
_BY_ARGUMENTS = {"SFTConfig": SFT, "DPOConfig": DPO, "KTOConfig": KTO, "RewardConfig": REWARD}
_PAIRS_AS_WHOLE_TEXTS = (("chosen_input_ids",), ("rejected_input_ids",))  # as ORPO and CPO have them


def objective_of(args: Any, columns: Collection[str] = ()) -> ObjectiveShape:
    """The objective of a trainer with these arguments. An unknown one is described by its data's `columns`."""
    if own := getattr(args, "objective_shape", None):
        return own
    for kind in type(args).__mro__:
        if kind.__name__ in _BY_ARGUMENTS:
            return _BY_ARGUMENTS[kind.__name__]
    for layout in (OTHER.columns, DPO.columns, KTO.columns, REWARD.columns, _PAIRS_AS_WHOLE_TEXTS):
        if all(name in columns for sequence in layout for name in sequence):
            return replace(OTHER, columns=layout)
    return OTHER
