"""Tune a model on rewards for its own answers."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from trl import GRPOConfig
from trl.trainer.utils import add_fused_lm_head

from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.data import DataArguments, PreparedData
from chunk_trl.data.prompts import prepare_prompts, prompt_settings
from chunk_trl.data.row_limit import RowLimit
from chunk_trl.errors import InputError
from chunk_trl.evaluation.rewards import NAMES, OURS, guarded, is_reward_name, load_reward, try_rewards
from chunk_trl.flag import flag
from chunk_trl.objectives import Objective
from chunk_trl.planner.objective import GRPO
from chunk_trl.reporting.reward_verdict import judge_reward
from chunk_trl.trainers.arguments import ChunkArguments, as_config
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.rl.grpo import LOSS_TYPES, GenerateFirst, GroupTrainer
from chunk_trl.trainers.rl.own_answers import ANSWERS_AT_ONCE, setting
from chunk_trl.trainers.rl.reference import streamed_base
from chunk_trl.trainers.workload import can_stream_reference

_CHOICES = {
    "loss_type": LOSS_TYPES,
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_ABOVE_ZERO = ("max_completion_length", "temperature", "top_p", "num_iterations", "num_generations_eval")
_COUNTS = ("num_generations", "steps_per_generation", "generation_batch_size", "answers_at_once")


@dataclass
class ChunkGRPOConfig(ChunkArguments, GRPOConfig):
    """TRL's `GRPOConfig` with the fields of `ChunkArguments`, and these."""

    reward_funcs: list[str] | None = flag("The rewards: ours such as final_answer_match, TRL's, or FILE.py:NAME.")
    max_length: int | None = flag("The most tokens in a prompt. A longer one is dropped.", 1024)
    signal_patience: int = flag("Stop if no prompt's answers differ in reward over the first N prompts; 0 never.", 16)
    max_cut_share: float | None = flag(
        "Stop if more of the first answers are cut at max_completion_length. Unset: 0.9, and in Python a warning."
    )
    answers_at_once: int | None = flag(ANSWERS_AT_ONCE)
    objective_shape = GRPO

    def __post_init__(self) -> None:
        for name in (*_ABOVE_ZERO, *_COUNTS):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}; it must be above 0.")
        for name, most in (("beta", math.inf), ("signal_patience", math.inf), ("max_cut_share", 1), ("top_p", 1)):
            if not 0 <= (getattr(self, name) or 0) <= most:
                raise InputError(f"{name} is {getattr(self, name)}; use 0 {'to 1' if most == 1 else 'or more'}.")
        try:
            super().__post_init__()
        except ValueError as error:
            if isinstance(error, InputError) or "must be divisible by num_generations" not in str(error):
                raise
            raise InputError(
                f"a step has {self.generation_batch_size} answers, which is no multiple of num_generations "
                f"({self.num_generations}). Change per_device_train_batch_size or gradient_accumulation_steps: both "
                "count answers, not prompts."
            ) from None
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}; use one of {', '.join(choices)}.")
        if self.reward_funcs and self.reward_weights and len(self.reward_weights) != len(self.reward_funcs):
            raise InputError(f"reward_weights needs a number for each of the {len(self.reward_funcs)} reward_funcs.")

    @property
    def keeps_reference(self) -> bool:
        return bool(self.beta)

    @property
    def eval_batch_size(self) -> int:
        """As many answers at once as in training, which the memory has room for, and whole groups of them."""
        group = self.num_generations_eval or 1
        return (
            max(self.per_device_eval_batch_size, self.generation_batch_size // self.world_size, group) // group * group
        )


class ChunkGRPOTrainer(ChunkUpdateMixin, GroupTrainer):
    """TRL's `GRPOTrainer`, training every weight one chunk at a time, with one copy of the model in memory.

    A reward may also be a name that `--reward_funcs` takes. Rows without a `prompt` column are read as the recipe
    reads them. Each held-out prompt gets one greedy answer, unless `num_generations_eval` is set.

    ```python
    args = ChunkGRPOConfig("outputs/grpo", gradient_accumulation_steps=4, max_completion_length=256)
    trainer = ChunkGRPOTrainer("Qwen/Qwen2.5-0.5B-Instruct", "final_answer_match", args, train_dataset=sums)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any
    ) -> None:
        if isinstance(reward_funcs, TrainingArguments):
            raise InputError("The second parameter is reward_funcs, as in TRL's GRPOTrainer. Pass the config as args=.")
        config: Any = args
        if not isinstance(config, ChunkGRPOConfig):
            config = as_config(args, ChunkGRPOConfig, model, "GRPO", **{"steps_per_generation": None} if args else {})
        # A plan may have split the batch since the config was made.
        config.steps_per_generation = config.generation_batch_size // (config.train_batch_size * config.world_size)
        given = config.reward_funcs or [] if reward_funcs is None else reward_funcs
        given = list(given) if isinstance(given, list | tuple) else [given]
        has_adapter = kwargs.get("peft_config") is not None or hasattr(model, "peft_config")
        streams = config.keeps_reference and can_stream_reference(config) and not has_adapter
        longest = config.max_completion_length
        # TRL would take a name for a reward model's. Ours get their tokenizer once TRL has loaded it.
        rewards = [load_reward(each, None, longest) if is_reward_name(each) else each for each in given]
        with setting(config, beta=0.0) if streams else nullcontext():  # or TRL loads a second copy of the model
            super().__init__(model, rewards, config, *others, **kwargs)
        self.callback_handler.callbacks.insert(1, GenerateFirst(self))
        self.num_generations_eval = config.num_generations_eval or 1
        self._take_prompts(config.generation_batch_size // self.num_generations)
        for at, each in enumerate(given):
            reward = load_reward(each, self._tokenizer, longest) if each in OURS else self.reward_funcs[at]
            self.reward_funcs[at] = guarded(reward)
        if not (self.tools or self.rollout_func or self.environment_factories):  # those add to what a reward gets
            try_rewards(self.reward_funcs, self.train_dataset, self._tokenizer)
        if streams:
            self.beta, self.ref_model = config.beta, self._reference()

    def _reference(self) -> PreTrainedModel:
        reference = streamed_base(self.model, self.args)
        add_fused_lm_head(reference, temperature=self.temperature, cast_lm_head_to_fp32=self.args.cast_lm_head_to_fp32)
        use_sliced_head(reference)
        return reference

    def _while_saving(self, checkpoint: Path) -> None:
        self._save_answers(checkpoint, self.args.steps_per_generation * self.num_iterations)
        super()._while_saving(checkpoint)

    def _after_resuming(self, checkpoint: Path) -> None:
        super()._after_resuming(checkpoint)
        self._load_answers(checkpoint)


def grpo_settings(config: ChunkGRPOConfig) -> dict[str, Any]:
    """The keywords of `prepare_grpo` that a config decides."""
    return prompt_settings(config) | {"reward_funcs": config.reward_funcs or []}


def prepare_grpo(
    data_args: DataArguments,
    tokenizer: PreTrainedTokenizerBase,
    *,
    reward_funcs: list[str],
    row_limit: RowLimit | None = None,
    **settings: Any,
) -> PreparedData:
    """`prepare_prompts`, and a try of each reward on the rows, so that a fault shows before any weights load."""
    rewards = [guarded(load_reward(name, tokenizer, settings["max_completion_length"])) for name in reward_funcs]
    data = prepare_prompts(data_args, tokenizer, row_limit=row_limit, **settings)
    data.inspection.notes.extend(try_rewards(rewards, data.train, tokenizer))
    return data


def require_rewards(config: ChunkGRPOConfig) -> None:
    if not config.reward_funcs:
        raise InputError(f"--reward_funcs is missing. Give FILE.py:NAME, or any of {', '.join(NAMES)}.")


OBJECTIVE = Objective(
    ChunkGRPOConfig,
    ChunkGRPOTrainer,
    prepare_grpo,
    grpo_settings,
    judge=judge_reward,
    main_flags=("reward_funcs NAME...", "num_generations N", "max_completion_length N"),
)
