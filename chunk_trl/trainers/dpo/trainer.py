"""Direct preference optimization with chunk updates, and with one copy of the model."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments
from trl import DPOConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference

from chunk_trl.errors import InputError
from chunk_trl.trainers.arguments import ChunkArguments, as_config
from chunk_trl.trainers.dpo.one_model import OneModelDPOTrainer
from chunk_trl.trainers.dpo.scored_once import require_reference_settings
from chunk_trl.trainers.images import ImageArguments
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.token_batches import Layout, Pairs

LOSS_TYPES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
)
_BATCH_LOSSES = {"aot", "aot_unpaired", "sft"}  # no mean over pairs: a pair's loss depends on the others in its batch


@dataclass
class ChunkDPOConfig(ChunkArguments, ImageArguments, DPOConfig):
    """TRL's `DPOConfig` with the fields of `ChunkArguments`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # TRL would refuse these only at the first step, after the reference pass, or not at all.
        if unknown := [name for name in self.loss_type if name not in LOSS_TYPES]:
            raise InputError(f"loss_type is {unknown[0]!r}; use one or more of {', '.join(LOSS_TYPES)}.")
        divergences = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
        if self.f_divergence_type not in divergences:
            raise InputError(f"f_divergence_type is {self.f_divergence_type!r}; use one of {', '.join(divergences)}.")
        if not self.beta > 0 and self.loss_type != ["sft"]:
            raise InputError(f"beta is {self.beta:g}, with which the chosen answers are not learned; try 0.1.")
        require_reference_settings(self)


class ChunkDPOTrainer(ChunkUpdateMixin, OneModelDPOTrainer):
    """TRL's `DPOTrainer`, training every weight one chunk at a time, with no second model in memory.

    The constructor scores the pairs with the model as it is given, or with `ref_model`. Those scores are the reference
    from then on, and every checkpoint carries them.

    ```python
    trainer = ChunkDPOTrainer("outputs/sft", args=ChunkDPOConfig("outputs/dpo", chunk_num=8), train_dataset=pairs)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(
        self, model: Any, ref_model: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any
    ) -> None:
        if isinstance(ref_model, TrainingArguments):
            raise InputError("The second parameter is ref_model, as in TRL's DPOTrainer. Pass the config as args=.")
        if not (isinstance(args, ChunkArguments) and isinstance(args, DPOConfig)):
            args = as_config(args, ChunkDPOConfig, model, "DPO")
        super().__init__(model, ref_model, args, *others, **kwargs)

    def _token_layout(self) -> Layout | None:
        is_stock = type(self.data_collator) is DataCollatorForPreference and self._keeps_methods_of(OneModelDPOTrainer)
        return Pairs(self.data_collator) if is_stock and _BATCH_LOSSES.isdisjoint(self.args.loss_type) else None
