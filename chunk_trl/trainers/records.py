"""`Records`: what a saved model carries beside its weights: its fingerprint, and digests of its training rows."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import DatasetMixtureConfig

from chunk_trl.data import PreparedData
from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.readers.columnar import read_dataset
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.trained_rows import TrainedRows
from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import TRAINED_ROWS, forget_earlier_model
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.carry_over import cache_restored
from chunk_trl.trainers.distributed.parallel import splits_weights
from chunk_trl.trainers.fingerprinting import Fingerprinter

_Trainer: Any = object  # stands for the trainer that follows


class Records(_Trainer):
    """It must come before every class that writes to the saved folder.

    The digests, whose rows `chunk-trl eval` does not score, come from `PreparedData.configure` or from a `Dataset` in a
    layout that we read. Of any other data nothing is known, and none are saved.
    """

    _trained_rows: TrainedRows | None = None
    _read: PreparedData | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # TRL replaces the rows by their tokens.
        given = kwargs.get("train_dataset", next((value for value in args if isinstance(value, Dataset)), None))
        self._unrecorded = given if isinstance(given, Dataset) else None
        self.fingerprinter = Fingerprinter()
        super().__init__(*args, **kwargs)
        if self._read:
            self._read.configure(self.model, self.args)

    def _read_layout(
        self,
        prepare: Callable[..., PreparedData],
        rows: Any,
        tokenizer: PreTrainedTokenizerBase,
        chat_template_kwargs: Any = None,
        **settings: Any,
    ) -> Any:
        """Tokenize, as the recipe does, rows in a layout that TRL does not know."""
        all_rows = DatasetMixtureConfig(test_split_size=0)
        source = DataArguments(dataset_name=rows, chat_template_kwargs=chat_template_kwargs)
        data = prepare(source, tokenizer, mixture=all_rows, **settings)
        for warning in data.inspection.warnings:
            warnings.warn(warning, stacklevel=1)
        self._read = self._read or data  # the training rows come first
        return data.train

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.should_save:
            self._record_rows()
        if self.state.global_step == 0 and not splits_weights(
            self
        ):  # No checkpoint is loaded yet, so this is the base.
            self.fingerprinter.probe_base(self.model, self.processing_class, self.args)
        output = super().train(*args, **kwargs)
        self.fingerprinter.after_training(self)
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with cache_restored(self.model):
            super().save_model(output_dir, _internal_call)
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            forget_earlier_model(folder)
            (folder / TRAINED_ROWS).unlink(missing_ok=True)
            # The stock `push_to_hub` can upload a checkpoint with all that is in it.
            if self._trained_rows and folder.is_dir() and not (_internal_call and self.args.push_to_hub):
                self._trained_rows.save(folder)
        if not _internal_call:
            self.fingerprinter.record(self, folder)

    def _after_resuming(self, checkpoint: Path) -> None:
        super()._after_resuming(checkpoint)
        if self._trained_rows:
            self._trained_rows.add_saved(checkpoint)

    def _record_rows(self) -> None:
        prepared: TrainedRows | None = getattr(self.model, "trained_rows", None)
        record, rows, self._unrecorded = prepared or self._trained_rows or TrainedRows(), self._unrecorded, None
        if (rows is not None and self._add_rows(record, rows)) or prepared:
            self._trained_rows = record
            if base := getattr(unwrapped(self.model), "name_or_path", None):
                record.add_saved(Path(base))  # what an earlier run trained on

    def _add_rows(self, record: TrainedRows, rows: Dataset) -> bool:
        rows = rows.remove_columns([name for name in rows.column_names if name.endswith("_ids") or name == "labels"])
        text_column = getattr(self.args, "dataset_text_field", "text")
        reader = SampleReader(DataArguments(), text_column=text_column, images=not self._text_only)
        try:
            return bool(rows.column_names) and record.add_part(
                reader, Part("rows", partial(read_dataset, rows, "rows"))
            )
        except InputError:
            return False
