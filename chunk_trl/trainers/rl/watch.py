"""`RewardWatch`: stops a run whose first answers give it nothing to learn from, and saves a few answers along it."""

import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from chunk_trl.errors import RunError
from chunk_trl.model_folder.files import ANSWERS

_GROUPS_FOR_CUTS = 4
_USUAL_CUT_SHARE = 0.9
_SAVED, _SAVES = 4, 10  # answers at a time, and times in a run
_SHOWN = 200  # characters


@dataclass(frozen=True)
class Answer:
    prompt: Any
    answer: Any
    rewards: dict[str, float | None]
    tokens: int
    cut: bool

    def __str__(self) -> str:
        rewards = ", ".join(
            f"{name} {'none' if value is None else f'{value:g}'}" for name, value in self.rewards.items()
        )
        return f"{show_sample(self.prompt, self.answer)}\n  reward  {rewards}"


def show_sample(prompt: Any, answer: Any) -> str:
    """Two indented lines, in which a control character cannot act on the terminal."""
    texts = (side if isinstance(side, str) else str(side[-1].get("content") or side[-1]) for side in (prompt, answer))
    shown = [repr(text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}") for text in texts]
    return f"  prompt  {shown[0]}\n  answer  {shown[1]}"


class RewardWatch(TrainerCallback):
    """Every process gives `observe` the answers of all, so that all reach the same decision."""

    def __init__(self, args: Any) -> None:
        self._args, self._path = args, Path(args.output_dir, ANSWERS)
        self._saved_step: int | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._groups = self._cut = 0
        self._has_signal = self._has_ends = state.global_step > 0  # a resumed run has passed
        self._saved_step, self._path = None, Path(str(args.output_dir), ANSWERS)
        if args.should_save and self._path.is_file():
            lines = self._path.read_bytes().splitlines(keepends=True)
            kept = (line for line in lines if state.global_step and 0 <= _step_of(line) <= state.global_step)
            self._path.write_bytes(b"".join(kept))

    def observe(self, answers: Sequence[Answer], has_signal: bool, state: TrainerState) -> None:
        """`has_signal` is whether the rewards of any prompt's answers differ."""
        args, step = self._args, state.global_step
        self._groups += len(answers) // args.num_generations
        self._cut += sum(answer.cut for answer in answers)
        self._has_signal |= has_signal
        self._latest = answers
        if step % math.ceil(state.max_steps / _SAVES) == 0:
            self._write(answers[:_SAVED], step + 1, "train")

    def observe_held_out(self, answers: Sequence[Answer], state: TrainerState) -> None:
        """The same prompts each time, so that their answers can be followed."""
        if state.max_steps and self._saved_step != state.global_step:
            self._saved_step = state.global_step
            self._write(answers[:_SAVED], state.global_step, "held-out")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_last = state.global_step >= state.max_steps
        if not self._has_ends and (is_last or self._groups >= _GROUPS_FOR_CUTS):
            self._has_ends = True
            self._judge_cuts(self._cut / (self._groups * args.num_generations))
        if args.signal_patience and not self._has_signal and (is_last or self._groups >= args.signal_patience):
            raise RunError(self._no_signal(state.global_step))

    def _judge_cuts(self, share: float) -> None:
        args = self._args
        if share <= (_USUAL_CUT_SHARE if args.max_cut_share is None else args.max_cut_share):
            return
        problem = f"{share:.0%} of the first answers were cut at --max_completion_length {args.max_completion_length}"
        if args.max_cut_share is None:
            warnings.warn(f"{problem}, so the rewards judge unfinished text.", stacklevel=1)
            return
        sample = next((answer for answer in self._latest if answer.cut), self._latest[0])
        raise RunError(
            f"{problem}, so the rewards judge unfinished text, and the run stopped. Raise that limit, or ask for "
            f"shorter answers in the prompt. If cut answers are meant, give --max_cut_share 1. A sample:\n{sample}"
        )

    def _no_signal(self, step: int) -> str:
        values = {name: {each.rewards[name] for each in self._latest} for name in self._latest[0].rewards}
        told = (
            f"{name} gave {'no number' if (value := min(seen, key=str)) is None else f'{value:g}'} throughout"
            if len(seen) == 1
            else f"{name} differed only between prompts"
            for name, seen in values.items()
        )
        return (
            f"all answers to a prompt got the same reward, for each of the first {self._groups} prompts, so there is "
            f"nothing to learn from, and the run stopped at step {step}. In the last batch, {', and '.join(told)}. "
            "If that is wrong for the sample below, mend the reward. If the task is too hard or too easy, add a reward "
            "for partial progress, change the prompts, or raise --num_generations or --temperature. To wait longer for "
            f"a rare reward, raise --signal_patience. A sample:\n{self._latest[0]}"
        )

    def _write(self, answers: Sequence[Answer], step: int, split: str) -> None:
        if self._args.should_save:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                for answer in answers:
                    record = {"step": step, "split": split, **asdict(answer)}
                    file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _step_of(line: bytes) -> int:
    """-1 for a line that a kill has cut short."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):
        return -1
