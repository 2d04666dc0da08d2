"""`OwnAnswers`: what GRPO and distillation share. It goes before TRL's trainer, and after `ChunkUpdateMixin`."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import IterableDataset
from torch.utils.data import Sampler
from trl.trainer.utils import RepeatSampler

from chunk_trl.data.prompts import ROW, column_names, prepare_prompts, prompt_settings, unpack
from chunk_trl.errors import InputError
from chunk_trl.trainers.distributed.parallel import splits_weights
from chunk_trl.trainers.rl.generation import generating, without_checkpointing

ANSWERS_AT_ONCE = "The most answers that are generated together. Unset: all of a step, or as many as fit the memory."
_Trainer: Any = object  # stands for the trainer that follows


@contextmanager
def setting(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class _ByEpoch(Sampler[int]):
    """TRL's sampler draws each epoch's order from one generator, so a resume would get the first epoch's again."""

    def __init__(self, sampler: RepeatSampler, epoch: Callable[[], int]) -> None:
        self._sampler, self._epoch = sampler, epoch

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        self._sampler.generator.manual_seed(self._sampler.seed)
        for _ in range(self._epoch()):
            next(iter(self._sampler), None)
        return iter(self._sampler)


class OwnAnswers(_Trainer):
    """Takes rows from `prepare_prompts` as well as TRL's own, and generates faster."""

    train_dataset: Any
    eval_dataset: Any
    _step: int
    _buffered_inputs: Any
    _prompt_ids: list[list[int]] | None = None
    _columns: list[str] | None = None

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().evaluate(self._as_prompts(eval_dataset), *args, **kwargs)

    def _take_prompts(self, per_step: int) -> None:
        """For the end of a constructor: reads the rows that are in our layouts, and stops answers where they end."""
        self.train_dataset = self._as_prompts(self.train_dataset)
        self.eval_dataset = self._as_prompts(self.eval_dataset)
        if self._read:
            self._read.configure(self.model, self.args)
            self.eos_token_ids[:] = dict.fromkeys([*self.eos_token_ids, *self._read.stop_token_ids])
            self.generation_config.eos_token_id = self.eos_token_ids
        if isinstance(self.train_dataset, Sized) and len(self.train_dataset) < per_step:
            raise InputError(
                f"a step answers {per_step} prompts, and the data has {len(self.train_dataset)}. Give more rows, or "
                "lower per_device_train_batch_size or gradient_accumulation_steps."
            )

    def _as_prompts(self, rows: Any) -> Any:
        if isinstance(rows, dict):
            return {name: self._as_prompts(part) for name, part in rows.items()}
        if rows is None or isinstance(rows, str) or self.environment_factories:
            return rows
        if {"prompt", ROW} & next(iter(rows), {}).keys():
            return rows
        options = self.args.chat_template_kwargs
        return self._read_layout(prepare_prompts, rows, self._tokenizer, options, **prompt_settings(self.args))

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler[int]:
        sampler = super()._get_train_sampler(*args, **kwargs)
        return _ByEpoch(sampler, lambda: int(self.state.epoch or 0)) if self.shuffle_dataset else sampler

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        """As `EndlessStream`, but after TRL has shuffled and grouped the stream, so that its passes do not mix."""
        is_endless = is_training and isinstance(dataset, IterableDataset) and next(iter(dataset), None) is not None
        dataset = dataset.repeat(None) if is_endless else dataset
        return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self._prompt_ids = None
        if ROW in inputs[0]:
            if self._columns is None:
                self._columns = column_names(self.train_dataset)
            self._prompt_ids, inputs = [row["prompt_ids"] for row in inputs], unpack(inputs, self._columns)
        with without_checkpointing(self.model):
            return super()._generate_and_score_completions(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """TRL counts the tokens as it generates them."""

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        return (self._prompt_ids, None, {}) if self._prompt_ids else super()._tokenize_prompts(prompts)

    def _generate_single_turn(self, prompts: Any, images: Any, fields: Any, *args: Any, **kwargs: Any) -> Any:
        generate = super()._generate_single_turn
        if self.use_vllm:
            return generate(prompts, images, fields, *args, **kwargs)
        at_once = len(prompts) if images or fields else self.args.answers_at_once or len(prompts)
        answers = []
        for start in range(0, len(prompts), at_once):
            with self._generating():
                found = generate(prompts[start : start + at_once], images, fields, *args, **kwargs)
            answers += found[0] if isinstance(found, tuple) else found
        return (answers, *found[1:]) if isinstance(found, tuple) else answers  # GRPO's others are for vLLM

    @contextmanager
    def _generating(self) -> Iterator[None]:
        config, was_training = deepcopy(self.generation_config), self.model.training
        config.use_cache = config.use_cache is not False  # a trainer turns the model's own default off
        paged = getattr(self, "use_transformers_continuous_batching", False)
        plain = (config.num_beams or 1) == 1 and not (paged or splits_weights(self))
        stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        # For continuous batching TRL would cast the model, and with it fp32 weights and the rotary frequencies.
        uncast = setting(self.args, bf16=False, fp16=False)
        with uncast, setting(self, generation_config=config), generating(self.model, stops, fewer_rows=plain):
            yield
        if paged:
            self.model.train(was_training)

    @contextmanager
    def _greedily(self) -> Iterator[None]:
        config = deepcopy(self.generation_config)
        config.update(do_sample=False, temperature=None, top_p=None, top_k=None, min_p=None)
        with setting(self, generation_config=config):
            yield

    def _save_answers(self, checkpoint: Path, batches_per_generation: int) -> None:
        """Answers that later steps have still to learn from. Other weights gave them, so no resume could."""
        if self._step % batches_per_generation:
            torch.save(send_to_device(self._buffered_inputs, "cpu"), self._answers_file(checkpoint))

    def _load_answers(self, checkpoint: Path) -> None:
        if (path := self._answers_file(checkpoint)).is_file():
            self._buffered_inputs = torch.load(path, self.args.device, weights_only=True)
            self._step = self.state.global_step * self.args.gradient_accumulation_steps

    def _answers_file(self, checkpoint: Path) -> Path:
        """Under another batch size or number of processes they are not found, and TRL generates anew."""
        args = self.args
        return checkpoint / f"answers_{args.process_index}_of_{args.world_size}x{args.train_batch_size}.pt"
