"""Teach a model to answer as a larger one would, on its own answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainingArguments
from trl import DistillationConfig

from chunk_trl.data import DataArguments, PreparedData
from chunk_trl.data.prompts import prepare_prompts, prompt_settings
from chunk_trl.data.row_limit import RowLimit
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.model_folder.source import loading
from chunk_trl.models.own_class import context_length, read_config
from chunk_trl.objectives import Objective
from chunk_trl.planner.objective import DISTILL
from chunk_trl.trainers.arguments import ChunkArguments, as_config
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.rl.distill import StudentTrainer
from chunk_trl.trainers.rl.own_answers import ANSWERS_AT_ONCE, setting
from chunk_trl.trainers.rl.teacher import (
    NO_TEACHER,
    NamedTeacher,
    digest_teachers,
    find_teachers,
    require_same_rows,
    require_same_tokens,
    rows_of,
    should_stream,
)


@dataclass
class ChunkDistillationConfig(ChunkArguments, DistillationConfig):
    """TRL's `DistillationConfig` with the fields of `ChunkArguments`, and these."""

    teacher_load_in_4bit: bool = flag("Hold the teacher in 4 bits. The student then learns its rounding too.", False)
    stream_teacher: bool | None = flag("Leave the teacher in its files, and read each layer in turn. Unset: if needed.")
    max_length: int | None = flag("The most tokens in a prompt. A longer one is dropped.", 1024)
    answers_at_once: int | None = flag(ANSWERS_AT_ONCE)
    objective_shape = DISTILL

    def __post_init__(self) -> None:
        for name in ("max_completion_length", "temperature", "top_p", "answers_at_once"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}; it must be above 0.")
        for name in ("beta", "top_p"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} is {getattr(self, name)}; use 0 to 1.")
        super().__post_init__()

    @property
    def eval_batch_size(self) -> int:
        """Prompts to answer: a whole step's, as in training. The answers are then scored in micro-batches."""
        return max(self.per_device_eval_batch_size, self.per_device_train_batch_size * self.gradient_accumulation_steps)


class ChunkDistillationTrainer(ChunkUpdateMixin, StudentTrainer):
    """TRL's `DistillationTrainer`, training every weight of the student one chunk at a time.

    The teacher is `teacher_model`, or else the config's `teacher_model_name_or_path`. One that is given by name may be
    in 4 bits or streamed. Rows without a `prompt` column are read as the recipe reads them.

    ```python
    args = ChunkDistillationConfig("outputs/student", max_completion_length=256)
    trainer = ChunkDistillationTrainer("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct", args, prompts)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(
        self, model: Any, teacher_model: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any
    ) -> None:
        if isinstance(teacher_model, TrainingArguments):
            raise InputError("The second parameter is teacher_model, as in TRL's trainer. Pass the config as args=.")
        config: Any = args
        if not isinstance(config, ChunkDistillationConfig):
            config = as_config(args, ChunkDistillationConfig, model, "Distillation")
        if not (teachers := find_teachers(config, teacher_model)):
            raise InputError(NO_TEACHER)
        student, tokenizer = _student(model, config, others[2] if len(others) > 2 else kwargs.get("processing_class"))
        for teacher in teachers.values():
            has_same_tokens = require_same_tokens(teacher, tokenizer)
            require_same_rows(teacher, student, may_cut=has_same_tokens and isinstance(teacher, NamedTeacher))
        config.stream_teacher = should_stream(config, teachers.values())
        for key, teacher in teachers.items():
            teachers[key] = teacher.load(config, rows_of(student)) if isinstance(teacher, NamedTeacher) else teacher
        self.teacher_digest = digest_teachers(teachers.values())
        with setting(config, teacher_model_init_kwargs=None):
            super().__init__(model, teachers.get(None, teachers), config, *others, **kwargs)
        self._take_prompts(config.train_batch_size * config.gradient_accumulation_steps * config.world_size)


def _student(model: Any, args: Any, processor: Any) -> tuple[Any, PreTrainedTokenizerBase]:
    """Its config and tokenizer, before TRL has loaded it."""
    options = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
    with loading(name := model if isinstance(model, str) else model.name_or_path, "The student"):
        config = read_config(name, **options) if isinstance(model, str) else model.config
        hub_options = {key: options.get(key) for key in ("revision", "trust_remote_code")}
        processor = AutoTokenizer.from_pretrained(name, **hub_options) if processor is None else processor
    return config, getattr(processor, "tokenizer", processor)


def distill_settings(config: ChunkDistillationConfig) -> dict[str, Any]:
    """The keywords of `prepare_distill` that a config decides."""
    return prompt_settings(config) | {"teachers": list(find_teachers(config).values())}


def prepare_distill(
    data_args: DataArguments,
    tokenizer: PreTrainedTokenizerBase,
    *,
    teachers: Sequence[NamedTeacher],
    row_limit: RowLimit | None = None,
    **settings: Any,
) -> PreparedData:
    """`prepare_prompts`, for teachers that have this vocabulary, and within their context. No weights are read."""
    unchecked = [teacher.name_or_path for teacher in teachers if not require_same_tokens(teacher, tokenizer)]
    if row_limit:
        limits = [row_limit.positions, *(context_length(teacher.config) for teacher in teachers)]
        row_limit = replace(row_limit, positions=min(filter(None, limits), default=None))
    data = prepare_prompts(data_args, tokenizer, row_limit=row_limit, **settings)
    data.inspection.warnings.extend(
        f"The teacher {name} has no tokenizer, so only the size of its vocabulary is checked." for name in unchecked
    )
    return data


OBJECTIVE = Objective(
    ChunkDistillationConfig,
    ChunkDistillationTrainer,
    prepare_distill,
    distill_settings,
    main_flags=("teacher_model_name_or_path MODEL", "teacher_load_in_4bit", "max_completion_length N"),
)
