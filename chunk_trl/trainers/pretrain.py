"""Pretraining on packed raw text with chunk updates: continued, or from scratch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedConfig, TrainingArguments

from chunk_trl.data.corpus import COLUMNS
from chunk_trl.data.readers.columnar import every_row
from chunk_trl.data.store import features, store
from chunk_trl.data.tokenize.blocks import DocumentEncoder, as_rows, pack
from chunk_trl.data.tokenize.documents import DOCUMENT_UNITS, Passage, split_documents
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.models.own_class import model_for_trainer, require_context
from chunk_trl.planner.objective import SFT
from chunk_trl.trainers.arguments import as_config
from chunk_trl.trainers.sft import ChunkSFTConfig, ChunkSFTTrainer

_PACKING: dict[str, Any] = {"packing": True, "packing_strategy": "wrapped"}
_FIXED = _PACKING | {"eval_packing": True, "completion_only_loss": False, "assistant_only_loss": False}


@dataclass
class ChunkPretrainConfig(ChunkSFTConfig):
    """`ChunkSFTConfig` for raw text that is packed into blocks of `max_length`."""

    document_unit: str = flag(
        "What an EOS token ends: a whole file or row, each line, or each paragraph.", "file", choices=DOCUMENT_UNITS
    )
    from_scratch: bool = flag("Take only the model's config, and start from random weights.", False)
    tokenizer_name_or_path: str | None = flag("With from_scratch: a tokenizer other than the model's own.")
    packing: bool = flag("Always true in pretraining.", True)
    packing_strategy: str = flag("Always `wrapped` in pretraining: a document goes on in the next block.", "wrapped")
    objective_shape = replace(SFT, name="pretrain", title="pretraining")

    def __post_init__(self) -> None:
        if self.document_unit not in DOCUMENT_UNITS:
            raise InputError(f"document_unit is {self.document_unit!r}; use one of {', '.join(DOCUMENT_UNITS)}.")
        if self.max_length is None or self.max_length < 2:
            raise InputError(f"max_length is {self.max_length}; pretraining needs a block size, such as 1024.")
        if self.tokenizer_name_or_path and not self.from_scratch:
            raise InputError("tokenizer_name_or_path needs from_scratch: trained weights fit only their own tokenizer.")
        if name := next((name for name, value in _FIXED.items() if getattr(self, name) not in (value, None)), None):
            raise InputError(
                f"{name} is {getattr(self, name)!r}, but pretraining packs all text into full blocks and learns every "
                "token. Remove it, or use supervised fine-tuning."
            )
        super().__post_init__()


class ChunkPretrainTrainer(ChunkSFTTrainer):
    """`ChunkSFTTrainer` on raw text: the rows of `text` are documents, packed into full blocks with no token lost.

    `model` may also be a config, which gives random weights. Evaluation adds `eval_perplexity`.

    ```python
    texts = Dataset.from_dict({"text": [path.read_text() for path in Path("books").iterdir()]})
    trainer = ChunkPretrainTrainer("HuggingFaceTB/SmolLM2-135M", ChunkPretrainConfig("out"), train_dataset=texts)
    trainer.train()
    ```
    """

    _holds_text = True

    def __init__(self, model: Any, args: TrainingArguments | None = None, *others: Any, **kwargs: Any) -> None:
        if not isinstance(args, ChunkPretrainConfig):
            args = as_config(args, ChunkPretrainConfig, model, "pretrained", **_PACKING)
        if isinstance(model, PreTrainedConfig) or (isinstance(model, str) and args.from_scratch):
            model = model_for_trainer(model, args, others, kwargs)
        self._loss_and_tokens = torch.zeros(2, dtype=torch.float64)
        super().__init__(model, args, *others, **kwargs)
        require_context(self.model.config, args.max_length)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The loss is a mean over tokens, where `Trainer`'s would count a short last block as a full one."""
        self._loss_and_tokens.zero_()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        loss, tokens = self.accelerator.reduce(self._loss_and_tokens.float().to(self.args.device), "sum").tolist()
        if tokens:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / tokens
            output.metrics[f"{metric_key_prefix}_perplexity"] = perplexity(loss / tokens)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = int((inputs["labels"][:, 1:] != -100).sum())
        result = super().prediction_step(model, inputs, *args, **kwargs)
        self._loss_and_tokens += torch.tensor([float(result[0]) * tokens, tokens], dtype=torch.float64)
        return result

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: TrainingArguments,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        columns = list(next(iter(dataset), {}))
        if "labels" in columns:  # Their masks must be packed with them.
            return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)
        if columns and not (formatting_func or {"input_ids", args.dataset_text_field} & set(columns)):
            raise InputError(
                f"The {dataset_name} data has the columns {', '.join(columns)}. Name the one with the text in "
                "dataset_text_field."
            )
        if args.shuffle_dataset:
            dataset = dataset.shuffle(seed=args.seed)
        encoder = None if "input_ids" in columns else DocumentEncoder(self._tokenizer)
        source = _Documents(
            dataset, dataset_name, encoder, args.dataset_text_field, args.document_unit, formatting_func
        )
        if not isinstance(dataset, Dataset):
            return IterableDataset.from_generator(_blocks, features(COLUMNS), {"rows": source, "size": args.max_length})
        stored = store(as_rows(pack(source.tokens(), args.max_length)), COLUMNS)
        if not len(stored.identities):
            raise InputError(f"The {dataset_name} data holds no text.")
        return stored.dataset


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


@dataclass(frozen=True)
class _Documents:
    """The rows of a data set. Without an encoder they are tokens already, and are joined as they are."""

    dataset: Any
    name: str
    encoder: DocumentEncoder | None
    column: str
    unit: str
    formatting_func: Callable[[dict[str, Any]], str] | None

    def tokens(self) -> Iterator[list[int]]:
        if self.encoder is None:
            return (row["input_ids"] for row in every_row(self.dataset))
        return self.encoder(split_documents(self._passages(), self.unit))

    def _passages(self) -> Iterator[Passage]:
        for number, row in enumerate(every_row(self.dataset)):
            text = self.formatting_func(row) if self.formatting_func else row[self.column]
            if not isinstance(text, str | None):
                raise InputError(f"The {self.name} data, row {number}: the text is a {type(text).__name__}, not a str.")
            yield Passage(text or "")


def _blocks(rows: _Documents, size: int) -> Iterator[dict[str, list[int]]]:
    for block in pack(rows.tokens(), size):
        yield {"input_ids": block}
