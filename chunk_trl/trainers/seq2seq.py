"""transformers' `Seq2SeqTrainer` with chunk updates."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.trainers.arguments import ChunkArguments
from chunk_trl.trainers.plain import TaskUpdateMixin


@dataclass
class ChunkSeq2SeqTrainingArguments(ChunkArguments, Seq2SeqTrainingArguments):
    """transformers' `Seq2SeqTrainingArguments` with the fields of `ChunkArguments`."""


class ChunkSeq2SeqTrainer(TaskUpdateMixin, Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer`, training every weight one chunk at a time.

    With `predict_with_generate`, a causal model continues each row from where its labels begin, and the predictions
    are the new tokens alone. (The stock trainer would hand it the answer as part of the prompt.)

    ```python
    args = ChunkSeq2SeqTrainingArguments("out", chunk_num=4, predict_with_generate=True)
    trainer = ChunkSeq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), train_dataset=rows)
    trainer.train()
    ```
    """

    _arguments = ChunkSeq2SeqTrainingArguments

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **gen_kwargs: Any
    ) -> Any:
        if prediction_loss_only or not self.args.predict_with_generate or self.model.config.is_encoder_decoder:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **gen_kwargs)
        inputs = send_to_device(inputs, self.args.device)
        labels = inputs.get("labels")
        prompts = _prompts(inputs["input_ids"], inputs.get("attention_mask"), labels)
        given = gen_kwargs or getattr(self, "_gen_kwargs", {})  # where evaluate() and predict() leave theirs
        settings = {"synced_gpus": is_deepspeed_zero3_enabled()} | {k: v for k, v in given.items() if v is not None}
        generated = self.model.generate(**prompts, **settings)[:, prompts["input_ids"].shape[1] :]
        loss = None if labels is None else super().prediction_step(model, inputs, True, ignore_keys)[0]
        return loss, generated, labels


def _prompts(ids: Tensor, mask: Tensor | None, labels: Tensor | None) -> dict[str, Tensor]:
    """Each row up to its first label, padded on the left. Labels may cover only the last positions."""
    keep = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool().clone()
    if labels is not None:
        keep[:, -labels.shape[1] :] &= (labels != IGNORED).cumsum(1) == 0
    if not keep.any(1).all():
        raise ValueError("A row has no prompt to generate from: set the labels of its prompt tokens to -100.")
    rows = [row[kept] for row, kept in zip(ids, keep, strict=True)]
    columns = {"input_ids": rows, "attention_mask": [torch.ones_like(row) for row in rows]}
    return {name: pad_sequence(values, batch_first=True, padding_side="left") for name, values in columns.items()}
