"""What every kind of task provides, and the values that pass between its steps."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from chunk_trl.data.readers.records import BadRow, Broken, Reading, Record
from chunk_trl.data.sources.locate import Part
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.tasks.readers.rows import Row

MAX_WINDOWED_CHARS = 2_000_000
Purpose = Literal["train", "score", "predict"]


@dataclass(frozen=True, slots=True)
class Example:
    """One thing to predict. `target` is None where the data gives no answer."""

    place: str
    inputs: tuple[str, ...]
    target: Any
    id: Any = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Feature:
    """One sequence for the model. An example may need several: windows, or candidates. `guide` helps to decode it."""

    example: int
    inputs: dict[str, Any]
    guide: Any = None


@dataclass(frozen=True)
class Frame:
    """What encoding must know of the model. `shift` counts the virtual tokens that PEFT puts before each output."""

    tokenizer: Any
    positions: int | None = None
    shift: int = 0
    encoder_decoder: bool = False
    labels: tuple[str, ...] = ()

    def limit(self, asked: int) -> int:
        return min(asked, self.positions or asked)

    def clipped(self, texts: Iterable[str], tokens: int) -> list[str]:
        """Far more than so many tokens of each text. A tokenizer needs 180 bytes a character before it truncates."""
        most = max(100 * tokens, 100_000)
        return [text[-most:] if self.tokenizer.truncation_side == "left" else text[:most] for text in texts]


@dataclass
class TaskArguments:
    max_length: int | None = flag("Most tokens in one sequence. Never more than the model has positions for.")
    predict_dataset_name: str | None = flag("Rows for --do_predict. Unset: the test split, or else the held-out rows.")
    max_train_samples: int | None = flag("Train on the first N rows only.")
    max_eval_samples: int | None = flag("Score the first N held-out rows only.")
    max_predict_samples: int | None = flag("Predict the first N rows only.")
    trust_remote_code: bool = flag("Run the Python code that comes with the model.", False)


class Task(ABC):
    arguments: type  # the dataclass of its own flags
    metrics: tuple[str, ...]
    roles: tuple[str, ...]  # what --column_map can map to; the last is the target
    columns: frozenset[str]  # every column that may be read
    libraries: tuple[str, ...] = ()
    folder_endings: tuple[str, ...] = ()  # of data files, besides those that every recipe reads
    name: str | None = None  # of a published task, which may have a sub-folder of that name
    variants: tuple[str, ...] = ("",)  # of its validation and test splits; the first is the main one
    generates = False

    def __init__(self, args: Any, frame: Frame) -> None:
        self.args, self.frame, self.tokenizer = args, frame, frame.tokenizer
        self.remarks: Counter[str] = Counter()  # what was done to how many rows
        self.labels: list[str] | None = None  # of the head, once `settle` has seen the data

    @staticmethod
    def published(args: Any) -> tuple[str, str | None] | None:
        """The Hub data set and configuration of the task that the flags name."""
        return None

    def records(self, part: Part, reading: Reading) -> Iterator[Record | Broken]:
        return part.read(reading)

    @abstractmethod
    def parse(self, row: Row) -> Iterator[Example]:
        """Raise `BadRow` for a row that cannot be used."""

    def group(self, example: Example) -> Any:
        """Examples of one group are never split between training and held-out data."""
        return example.inputs

    def settle(self, train: Sequence[Example], held_out: Sequence[Example]) -> None:  # noqa: B027
        """Decide what depends on all the data, such as the labels."""

    @abstractmethod
    def encode(self, examples: Sequence[Example], purpose: Purpose) -> Iterator[Feature]: ...

    def reduce(self, logits: Any, labels: Any) -> Any:
        """The little that `decode` needs of a batch's outputs."""
        return logits[0] if isinstance(logits, tuple) else logits

    @abstractmethod
    def decode(self, example: Example, outputs: list[tuple[Any, Any]]) -> Any:
        """The prediction, from the guide and the reduced output of each of the example's features."""

    @abstractmethod
    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]: ...

    def shown(self, example: Example, prediction: Any) -> dict[str, Any]:
        """A prediction as it is written to predictions.jsonl."""
        return {"prediction": prediction}

    def is_one_note(self, examples: Sequence[Example], predictions: Sequence[Any]) -> bool:
        """Whether a model gave one answer throughout, to rows that want several."""
        given = {self.shown(*pair)["prediction"] for pair in zip(examples, predictions, strict=True)}
        return len(given) == 1 and any(example.target != examples[0].target for example in examples)


def require_few_windows(texts: Iterable[str]) -> None:
    """A text that is cut into windows is tokenized whole."""
    if sum(map(len, texts)) > MAX_WINDOWED_CHARS:
        raise BadRow(f"its text is longer than the limit of {MAX_WINDOWED_CHARS:,} characters; split it")


def known_task(given: str | None, known: Collection[str]) -> str:
    name = (given or "").lower().replace("-", "")
    if name not in known:
        raise InputError(
            f"--task_name {f'{given} is unknown' if given else 'is missing'}. It takes {', '.join(known)}."
        )
    return name


def require_libraries(task: Task) -> None:
    for library in task.libraries:
        if find_spec(library) is None:
            raise InputError(
                f"This recipe's metrics need {library}, which comes with the `tasks` extra: "
                "run `pip install 'chunk-trl[tasks]'`, or in a clone `pip install '.[tasks]'`."
            )
