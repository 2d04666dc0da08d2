"""`--do_train false`: score a model as it is. No model is written, so the output folder may be the model's own."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from transformers import PrinterCallback, ProgressCallback

from chunk_trl.data import PreparedData
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import method_name
from chunk_trl.launch.adjust import adjust_loss
from chunk_trl.launch.device import claim_device
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.rows import read_rows
from chunk_trl.launch.run import Run
from chunk_trl.reporting.failures import explain

FORMAT_VERSION = 1
SCORES = "scores.json"
_NOT_SCORES = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time", "num_tokens")


def open_run(flags: Flags) -> Any:
    """A `Run`, or with `--do_train false` a `Scoring`, which a recipe uses in the same way."""
    return Scoring(flags) if flags.given.get("do_train") is False else Run(flags)


def scores_of(logs: Mapping[str, Any], prefix: str = "eval_") -> dict[str, float]:
    """What an evaluation says of the model, without its speed."""
    named = {key.removeprefix(prefix): value for key, value in logs.items() if key.startswith(prefix)}
    return {name: value for name, value in named.items() if name not in _NOT_SCORES}


class Scoring:
    finished = False
    peft_config = None

    def __init__(self, flags: Flags) -> None:
        if method := method_name(flags):
            raise InputError(
                f"--do_train false would score a new, untrained {method} adapter. Drop --peft_type, and give a "
                "trained adapter's folder as --model_name_or_path."
            )
        self.flags, self._path = flags, Path(flags.training.output_dir) / SCORES
        self._scores: dict[str, float] = {}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--output_dir {self._path.parent} cannot be made: {error.strerror}.") from error
        claim_device(flags.training)

    def say(self, text: str) -> None:
        if self.flags.training.should_save:
            print(text, flush=True)

    def read_data(self, prepare: Callable[..., PreparedData], tokenizer: Any, **settings: Any) -> PreparedData:
        data = read_rows(self.flags, prepare, tokenizer, settings)
        self.say(data.inspection.summary())
        return data

    def plan(self, *args: Any, **kwargs: Any) -> None:
        """Nothing trains, so there is nothing to plan."""

    def train(self, trainer: Any) -> None:
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        adjust_loss(trainer)
        if trainer.eval_dataset is not None and self.flags.given.get("do_eval") is not False:
            self._scores = scores_of(trainer.evaluate())
        elif not self.flags.training.do_predict:
            raise InputError("--do_train false leaves only scoring, and nothing is held out. Give --eval_dataset_name.")

    def save(self, trainer: Any, stop_token_ids: Sequence[int] = (), metrics: dict[str, float] | None = None) -> None:
        scores = self._scores | (metrics or {})
        if scores and self.flags.training.should_save:
            plain = {name: value if math.isfinite(value) else None for name, value in scores.items()}
            record = {"format_version": FORMAT_VERSION, "eval_loss": plain.pop("loss", None), "metrics": plain}
            self._path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
            self.say(f"held-out   loss {scores.get('loss', math.nan):.4f}\nsaved      {self._path}")
        trainer.end()

    def push(self) -> None:
        """The flags have refused --push_to_hub."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (plain := explain(error, self._path.parent, began=False)):
            raise plain from error
