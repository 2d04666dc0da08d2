"""GRPO's rewards by name: the scores of `chunk-trl eval`, TRL's own, and a user's `FILE.py:NAME`."""

import hashlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import module_from_spec, spec_from_file_location
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerState
from trl import rewards as trls

from chunk_trl.data.layouts.members import as_text
from chunk_trl.data.prompts import REFERENCE, ROW, column_names, unpack
from chunk_trl.errors import InputError, RunError
from chunk_trl.evaluation.scores import CALL_SCORES, gives_answer, is_json, turn_scores
from chunk_trl.models.responses import parse_response
from chunk_trl.trainers.rl.watch import show_sample

Reward = Callable[..., Any]
OURS = ("final_answer_match", "exact_match", "token_f1", "valid_json", *CALL_SCORES)
# Each is given the longest answer's length.
_TRLS: dict[str, Callable[[int], Reward]] = {
    "accuracy_reward": lambda _: trls.accuracy_reward,
    "reasoning_accuracy_reward": lambda _: trls.reasoning_accuracy_reward,
    "think_format_reward": lambda _: trls.think_format_reward,
    "get_cosine_scaled_reward": lambda longest: trls.get_cosine_scaled_reward(longest),
    "get_repetition_penalty_reward": lambda _: trls.get_repetition_penalty_reward(),
    "get_soft_overlong_punishment": lambda longest: trls.get_soft_overlong_punishment(longest, max(1, longest // 5)),
}
NAMES = (*OURS, *_TRLS)
_SAMPLE = "I do not know."
_MOST_WORDS = 5
_ROWS_TRIED, _MOST_ROWS_TRIED = 4, 256


def is_reward_name(reward: Any) -> bool:
    """To TRL, any other text is the name of a reward model."""
    return isinstance(reward, str) and (".py:" in reward or not ("/" in reward or Path(reward).is_dir()))


def load_reward(name: str, tokenizer: Any, longest: int) -> Reward:
    """Only those in `OURS` need the tokenizer."""
    if name in OURS:
        return _Score(name, tokenizer)
    if name in _TRLS:
        return _TRLS[name](longest)
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        near = get_close_matches(name, NAMES, 1)
        hint = f"Did you mean {near[0]}?" if near else f"Give FILE.py:NAME, or one of {', '.join(NAMES)}."
        raise InputError(f"--reward_funcs {name} is not a reward. {hint}")
    module = _run_file(Path(file).expanduser(), name)
    if not callable(found := getattr(module, function, None)) or inspect.isclass(found):
        own = (key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
        raise InputError(f"--reward_funcs {name}: {file} has no such function. It has {', '.join(own) or 'none'}.")
    return found


def _run_file(path: Path, name: str) -> Any:
    """Once for each content, since it may load a model. It can import the files beside it."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"--reward_funcs {name}: cannot read {path} ({error.strerror}).") from error
    key = f"rewards_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]}"
    if key not in sys.modules:
        module = sys.modules[key] = module_from_spec(spec_from_file_location(key, path))  # type: ignore[arg-type]
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        try:
            exec(compile(source, path, "exec"), vars(module))  # an import might take bytecode of the same second
        except (Exception, SystemExit) as error:
            del sys.modules[key]
            raise InputError(f"--reward_funcs {name}: the file raised {_described(error)}.") from error
    return sys.modules[key]


class _Score:
    """One of eval's scores. A row whose reference answer gives no ground for it gets None, which TRL leaves out."""

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self.__name__, self._tokenizer = name, tokenizer

    def __call__(self, completion_ids: list[list[int]], **columns: Any) -> list[float | None]:
        rows = (
            {name: values[at] for name, values in columns.items() if isinstance(values, list)}
            for at in range(len(completion_ids))
        )
        return [self._score(ids, row) for ids, row in zip(completion_ids, rows, strict=True)]

    def _score(self, ids: list[int], row: dict[str, Any]) -> float | None:
        tokenizer, known = self._tokenizer, row.get(REFERENCE)
        if known is None:  # rows as TRL takes them
            text = as_text(next((row[name] for name in ("answer", "solution") if name in row), None), "the answer")
            known = {"prompt": "", "text": text, "tools": row.get("tools")}
        has_stop = bool(ids) and getattr(tokenizer.added_tokens_decoder.get(ids[-1]), "special", False)
        text = tokenizer.decode(ids[: len(ids) - has_stop], clean_up_tokenization_spaces=False)
        answer, wanted = (
            parse_response(tokenizer, known["prompt"], side, known["tools"]) for side in (text, known["text"])
        )
        if self.__name__ == "valid_json":
            return float(is_json(answer.text))
        if not known["text"]:
            return float(bool(answer.calls)) if self.__name__ == "tool_call_valid" else None
        score = turn_scores(answer, wanted).get(self.__name__)
        if self.__name__ == "final_answer_match" and score is None and not wanted.calls:
            is_short = len(wanted.text.split()) <= _MOST_WORDS  # the final answer alone, such as "Paris"
            score = gives_answer(answer.text, wanted.text.strip(" \n.")) if is_short else None
        if self.__name__ in CALL_SCORES and not wanted.calls:
            score = not answer.calls  # or a model would learn to call whatever it is asked
        return None if score is None else float(score)


def guarded(reward: Reward) -> Reward:
    """The same function, whose errors name it and show what it was given."""
    if isinstance(reward, nn.Module | str) or hasattr(reward, "is_guarded"):
        return reward
    name = _name_of(reward)

    def call(**given: Any) -> list[float | None]:
        with _blaming(name, given):
            values = reward(**given)
        return _numbers(name, values, given)

    async def call_async(**given: Any) -> list[float | None]:
        with _blaming(name, given):
            values = await reward(**given)
        return _numbers(name, values, given)

    is_async = any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))
    wrapper: Any = call_async if is_async else call
    wrapper.__name__, wrapper.is_guarded = name, True
    return wrapper


def _name_of(reward: Any) -> str:
    reward = getattr(reward, "func", reward)
    return getattr(reward, "__name__", type(reward).__name__)


@contextmanager
def _blaming(name: str, given: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        takes = f"It is called with the keywords {', '.join(given)}; take those that it does not need as **kwargs"
        hint = f" {takes}." if isinstance(error, TypeError) and "argument" in str(error) else ""
        sample = show_sample(given["prompts"][0], given["completions"][0])
        form = (
            "text"
            if isinstance(given["completions"][0], str)
            else 'a list of messages, with its text at [0]["content"]'
        )
        raise RunError(
            f"the reward {name} raised {_described(error)}.{hint} Each of `completions` is {form}. The first:\n{sample}"
        ) from error


def _described(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def _numbers(name: str, values: Any, given: dict[str, Any]) -> list[float | None]:
    count, values = len(given["completions"]), values.tolist() if hasattr(values, "tolist") else values
    values = list(values) if isinstance(values, Iterator) else values
    if not isinstance(values, list | tuple) or len(values) != count:
        raise RunError(
            f"the reward {name} returned {values!r:.80} for {count} answers. Return a list, with a number for each."
        )
    for at, value in enumerate(values):
        if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
            sample = show_sample(given["prompts"][at], given["completions"][at])
            raise RunError(
                f"the reward {name} returned {value!r:.80}. Return a finite number, or None to skip. "
                f"It was for:\n{sample}"
            )
    return [None if value is None or math.isnan(value) else float(value) for value in values]


def try_rewards(rewards: Sequence[Reward], rows: Any, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Call each guarded reward on a few rows, with their reference answers and with a made-up one.

    Returns what each gave, in a sentence. Raises `InputError` for one that fails, or has a number for no row.
    """
    if isinstance(rows, Sized):  # from all parts of a mixture
        tried = [rows[at] for at in range(0, len(rows), math.ceil(len(rows) / _MOST_ROWS_TRIED) or 1)]  # type: ignore[index]
    else:
        tried = list(islice(rows, _MOST_ROWS_TRIED))
    tried = unpack(tried, column_names(rows)) if tried and ROW in tried[0] else tried
    told = []
    for reward in rewards:
        if not inspect.isfunction(reward) or inspect.iscoroutinefunction(reward):  # those need the trainer
            continue
        for start in range(0, len(tried), _ROWS_TRIED):
            batch = tried[start : start + _ROWS_TRIED]
            known = [row for row in batch if _reference(row)]
            found = {
                "reference answers": _mean(reward, known, [*map(_reference, known)], tokenizer),
                f'"{_SAMPLE}"': _mean(reward, batch, [_SAMPLE] * len(batch), tokenizer),
            }
            if means := [f"{mean:.3g} to {what}" for what, mean in found.items() if mean is not None]:
                told.append(f"The reward {reward.__name__} gives {' and '.join(means)}.")
                break
        else:
            hint = ""
            if reward.__name__ in NAMES and not any(map(_reference, tried)):
                hint = " It needs reference answers: name their column with --column_map YOUR_COLUMN=answer."
            elif reward.__name__ == "final_answer_match":
                hint = " It needs short reference answers, or ones that end in a number, `#### 42` or \\boxed{}."
            raise InputError(f"the reward {reward.__name__} returned no number for any of {len(tried)} rows.{hint}")
    return told


def _reference(row: dict[str, Any]) -> str:
    known = row[REFERENCE]["text"] if REFERENCE in row else row.get("answer", row.get("solution"))
    return str(known) if isinstance(known, str | int | float) else ""


def _mean(reward: Reward, rows: list[dict[str, Any]], texts: list[str], tokenizer: Any) -> float | None:
    if not rows:
        return None
    names = [name for name in rows[0] if name not in ("completion", "completion_ids")]
    given: dict[str, Any] = {name: [row[name] for row in rows] for name in names}
    prompts = given.pop("prompt")
    answers = [text if isinstance(prompts[0], str) else [{"role": "assistant", "content": text}] for text in texts]
    ids = [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts]
    given |= {"trainer_state": TrainerState(max_steps=1), "log_extra": _ignore, "log_metric": _ignore}
    try:
        values = reward(prompts=prompts, completions=answers, completion_ids=ids, **given)
    except RunError as error:
        raise InputError(f"tried before training, {error}") from error
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None


def _ignore(*_: Any, **__: Any) -> None:
    pass
