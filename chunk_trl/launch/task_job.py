"""What the five task recipes do alike: prepare the data, load the model, and train, score, save and predict."""

import inspect
import json
import warnings
from pathlib import Path
from typing import Any

from transformers import EvalPrediction, Trainer

from chunk_trl.artifacts.objections import ONE_ANSWER
from chunk_trl.errors import InputError
from chunk_trl.launch.run import Run
from chunk_trl.launch.task_model import TaskModel
from chunk_trl.launch.tokenizer import load_tokenizer
from chunk_trl.models.adapted import unwrapped
from chunk_trl.reporting.report import last_scores
from chunk_trl.tasks.prepare import Collator, Split, prepare
from chunk_trl.tasks.task import Task

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"
_LEAST_ROWS_JUDGED = 10  # fewer may all get one answer by chance


class TaskJob:
    """The data is read first, so that a fault in it shows before a long download.

    Example:
        job = TaskJob(run, Classification, AutoModelForSequenceClassification)
        job.finish(ChunkTrainer(job.model, flags.training, **job.trainer_parts()))
    """

    def __init__(self, run: Run, kind: type[Task], auto_class: Any = None) -> None:
        flags = run.flags
        self._run, self._args = run, flags.training
        self._one_note = False
        self._tokenizer = load_tokenizer(flags)
        self._source = TaskModel(flags, run.peft_config, self._tokenizer, auto_class)
        self.task = kind(flags.extra, self._source.frame)
        self.data = prepare(
            self.task,
            flags.data,
            trains=flags.trains,
            scores=flags.given.get("do_eval") is not False,
            predicts=self._args.do_predict,
            share=flags.mixture.test_split_size,
            seed=self._args.seed if self._args.data_seed is None else self._args.data_seed,
        )
        run.say(self.data.summary)
        self._source.fit(self.task)
        self._check_best_metric()
        self._check_smoothing()
        self._train, self._held_out = (split and split.dataset for split in (self.data.train, self.data.held_out))
        run.plan(self._train, self._held_out, auto_class=self._source.auto_class)
        self.model = self._source.load(self.task)

    def trainer_parts(self) -> dict[str, Any]:
        args, task = self._args, self.task
        # Generating is slow, so the checks during training take only the loss, unless more is asked for.
        by_score = str(args.metric_for_best_model or "loss").removeprefix("eval_") != "loss"
        scores = not task.generates or by_score or args.predict_with_generate
        if hasattr(args, "predict_with_generate"):
            args.predict_with_generate = task.generates
        return {
            "data_collator": self._collator(),
            "train_dataset": self._train,
            "eval_dataset": self._held_out,
            "processing_class": self._tokenizer,
            "compute_metrics": self._compute_metrics if scores else None,
            "preprocess_logits_for_metrics": task.reduce,
        }

    def finish(self, trainer: Trainer) -> None:
        run, data = self._run, self.data
        run.train(trainer)
        metrics = last_scores(trainer)
        trainer.compute_metrics, self._args.prediction_loss_only = None, False
        stops = [self._tokenizer.eos_token_id] if self.model.can_generate() else []
        try:
            predictions = self._predict(trainer, data.predict) if data.predict else []
            if data.held_out and metrics.keys() <= {"loss"}:
                found = predictions if data.predict is data.held_out else self._predict(trainer, data.held_out)
                metrics |= self._score(data.held_out, found)
            if self._one_note and data.held_out and len(data.held_out.examples) >= _LEAST_ROWS_JUDGED:
                self._warn_of_one_answer(data.held_out)
            for variant, split in data.variants.items():
                scores = self.task.score(split.examples, self._predict(trainer, split))
                metrics |= {f"{name}_{variant}": value for name, value in scores.items()}
        finally:  # a model that has trained is saved, even if scoring it runs out of memory or is interrupted
            metrics.pop("loss", None)
            run.save(trainer, stops, metrics)
            if self._args.should_save:
                self._source.save_labels(Path(self._args.output_dir))
        if metrics:
            run.say("scores     " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        if data.predict and self._args.should_save:
            self._write(data.predict, predictions)

    def _collator(self) -> Collator:
        base = unwrapped(self.model)
        pad = self._tokenizer.pad_token_id or 0
        if self._source.task_type == "SEQ_2_SEQ_LM" and self._args.label_smoothing_factor:
            if not hasattr(base, "prepare_decoder_input_ids_from_labels"):
                raise InputError(f"--label_smoothing_factor does not work on {type(base).__name__}. Remove it.")
            return Collator(pad, decoder_inputs=base.prepare_decoder_input_ids_from_labels)
        trims = self._source.task_type == "CAUSAL_LM" and "logits_to_keep" in inspect.signature(base.forward).parameters
        return Collator(pad, trims and not self._source.virtual_tokens)

    def _compute_metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        assert self.data.held_out
        return self._score(self.data.held_out, self.data.held_out.decode(prediction.predictions))

    def _score(self, held_out: Split, predictions: list[Any]) -> dict[str, float]:
        self._one_note = self.task.is_one_note(held_out.examples, predictions)
        return self.task.score(held_out.examples, predictions)

    def _warn_of_one_answer(self, held_out: Split) -> None:
        """Learning how common each label is lowers the loss, so the verdict cannot tell."""
        text = f"All {len(held_out.examples):,} {ONE_ANSWER}: the model has not learned the task."
        if self.data.train:
            text += (
                " Train for longer, or, if the loss went flat early, start again with "
                f"--learning_rate {self._args.learning_rate / 3:.2g} --warmup_steps 0.1."
            )
        warnings.warn(text, stacklevel=1)

    def _predict(self, trainer: Trainer, split: Split) -> list[Any]:
        return split.decode(trainer.predict(split.dataset).predictions)

    def _check_best_metric(self) -> None:
        """Trainer would find out at its first checkpoint."""
        name = str(self._args.metric_for_best_model or "loss").removeprefix("eval_")
        if name != "loss" and name not in (names := self.task.metrics):
            raise InputError(f"--metric_for_best_model {name} is not measured here. It takes loss, {', '.join(names)}.")
        if name == "mse" and "greater_is_better" not in self._run.flags.given:
            self._args.greater_is_better = False

    def _check_smoothing(self) -> None:
        if not self._args.label_smoothing_factor:
            return
        if "mse" in self.task.metrics:
            raise InputError("--label_smoothing_factor needs classes, and these labels are numbers. Remove it.")
        if self._source.task_type == "QUESTION_ANS":
            warnings.warn("--label_smoothing_factor is not used: answer spans are not smoothed.", stacklevel=1)

    def _write(self, split: Split, predictions: list[Any]) -> None:
        path = Path(self._args.output_dir) / PREDICTIONS
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for index, (example, prediction) in enumerate(zip(split.examples, predictions, strict=True)):
                row = {"index": index, "id": example.id, **self.task.shown(example, prediction)}
                row |= {"place": example.place, "format_version": FORMAT_VERSION}
                file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
        self._run.say(f"predicted  {path}")
