"""The flags that say where the data is and how to read it."""

from dataclasses import dataclass, field

from trl import ScriptArguments

from chunk_trl.data.layouts.columns import FORMATS


@dataclass
class DataArguments(ScriptArguments):
    """TRL's `ScriptArguments`, plus held-out data and the flags for files that cannot be understood unaided.

    Example:
        DataArguments(dataset_name="faq.csv", column_map=["Frage=question", "Antwort=answer"])
    """

    dataset_name: str | None = field(
        default=None, metadata={"help": "Training data: a file, a folder, a quoted glob or a Hub id."}
    )
    eval_dataset_name: str | None = field(
        default=None,
        metadata={"help": "Held-out data, named like --dataset_name. Default: its test split, or a small share of it."},
    )
    dataset_format: str = field(
        default="auto",
        metadata={"help": "The layout of a row, where its columns fit several.", "choices": ["auto", *FORMATS]},
    )
    dataset_encoding: str | None = field(
        default=None, metadata={"help": "The encoding of files that are not in UTF-8, -16 or -32, such as cp1252."}
    )
    column_map: list[str] | None = field(
        default=None,
        metadata={"help": "Columns to read under another name, as YOURS=OURS: src=question context=unused."},
    )
    role_map: list[str] | None = field(
        default=None, metadata={"help": "Roles to read under another name, as YOURS=OURS: narrator=user."}
    )
    skip_bad_rows: bool = field(
        default=False, metadata={"help": "Skip and count broken rows instead of stopping at the first."}
    )
