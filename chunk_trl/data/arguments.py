"""The flags that say where the data is and how to read it."""

from dataclasses import dataclass
from typing import Any

from trl import ScriptArguments

from chunk_trl.data.layouts.columns import FORMATS
from chunk_trl.data.sources.locate import InMemory, name_of
from chunk_trl.flag import flag


@dataclass
class DataArguments(ScriptArguments):
    """TRL's `ScriptArguments`, plus held-out data and the flags for files that cannot be understood unaided.

    `dataset_name` and `eval_dataset_name` may also be a `datasets.Dataset`, a `DatasetDict` or a stream.

    Example:
        DataArguments(dataset_name="faq.csv", column_map=["Frage=question", "Antwort=answer"])
    """

    dataset_name: str | None = flag("Training data: a file, a folder, a quoted glob or a Hub id.")
    eval_dataset_name: str | None = flag("Held-out data, named like --dataset_name. Default: a test split or a share.")
    dataset_format: str = flag("A row's layout, where its columns fit several.", "auto", choices=["auto", *FORMATS])
    dataset_encoding: str | None = flag("The encoding of files that are not in UTF-8, -16 or -32, such as cp1252.")
    column_map: list[str] | None = flag("Columns to read under another name, as YOURS=OURS: src=question id=unused.")
    role_map: list[str] | None = flag("Roles to read under another name, as YOURS=OURS: narrator=user.")
    skip_bad_rows: bool = flag("Skip and count broken rows instead of stopping at the first.", False)
    chat_template_kwargs: dict[str, Any] | None = flag(
        'A JSON object for the chat template, such as {"enable_thinking": false}. A row\'s own column wins.'
    )

    def __post_init__(self) -> None:
        for name in ("dataset_name", "eval_dataset_name"):
            if (data := getattr(self, name)) is not None:
                setattr(self, name, name_of(data))
        if isinstance(self.dataset_name, InMemory) and self.dataset_name.is_stream:
            self.dataset_streaming = True
