"""The figure that a run is judged by."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Criterion:
    """A trainer logs the figure as `name`, and on held-out data as `eval_<name>`.

    The progress, the plot, the verdict, early stopping, the push gate and the card all go by it. `beside` is another
    logged figure that is shown with it, as its key and its title. The verdict reads a standard error from
    `eval_<name>_error`, if that is logged.
    """

    name: str = "loss"
    higher_is_better: bool = False
    beside: tuple[str, str] | None = None

    @property
    def held_out(self) -> str:
        return f"eval_{self.name}"

    def stored(self) -> dict[str, Any]:
        return {"criterion": {"name": self.name, "higher_is_better": self.higher_is_better}}

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> Self:
        """From a report or a checkpoint's settings. One that names none goes by its loss."""
        stored = record.get("criterion")
        return cls(str(stored.get("name")), bool(stored.get("higher_is_better"))) if isinstance(stored, dict) else cls()


LOSS = Criterion()
REWARD = Criterion("reward", higher_is_better=True, beside=("completions/mean_length", "answer length"))
