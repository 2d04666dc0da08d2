"""Score the tuned model and then its base on the same rows, and sum both up."""

import gc
import math
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import Any, TypeVar

from tqdm.auto import tqdm

from chunk_trl.artifacts.figures import FORMAT_VERSION
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.data import DataArguments
from chunk_trl.data.inspection import counted
from chunk_trl.data.judged import reward_figures
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.data.tokenize.images import shortened, with_vision_if_needed
from chunk_trl.errors import InputError, RunError
from chunk_trl.evaluation.answers import Answer, WithImages, generate_all, surprises
from chunk_trl.evaluation.rows import BLOCK_TOKENS, Case, HeldOut, Turn, read_general_text, read_held_out
from chunk_trl.evaluation.scores import (
    CALL_SCORES,
    SCORES,
    Estimate,
    estimate_interval,
    per_token,
    share_interval,
    turn_scores,
)
from chunk_trl.evaluation.speaker import Speaker, trained_rows
from chunk_trl.models.responses import parse_response
from chunk_trl.models.vision import takes_images

USUAL_MAX_LENGTH = 4096
_LONGEST_SHARED_LIMIT = 1024
_SECONDS_BETWEEN_LINES = 30
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Settings:
    general_text: str | None
    general_blocks: int
    max_rows: int | None
    max_length: int | None
    max_new_tokens: int | None
    batch_size: int | None
    score_trained_rows: bool


@dataclass(frozen=True)
class Comparison:
    figures: dict[str, Any]
    """eval.json. It holds none of the data."""
    rows: list[dict[str, Any]]
    """answers.jsonl."""
    notes: list[str]


@dataclass(frozen=True)
class _Scores:
    rows: list[dict[str, Any]]
    general: list[tuple[float, int]]
    turns: list[list[dict[str, Any]]]
    """For each row, the answer and the scores of each of its turns."""
    nats: list[float]
    """The summed loss of each row, and then of each undesirable answer."""

    def estimates(self) -> dict[str, Estimate]:
        name, unit = ("loss", "tokens") if "loss" in self.rows[0] else ("loss_per_byte", "bytes")
        loss = {name: per_token([(row[name] * row[unit], row[unit]) for row in self.rows])}
        return loss | ({"general_perplexity": per_token(self.general).exp()} if self.general else {})

    def count_per_byte(self, sizes: list[int]) -> None:
        """Spread each row's loss over the bytes of its answers, which do not depend on the tokenizer."""
        for row, size in zip(self.rows, sizes, strict=True):
            row |= {"loss_per_byte": row.pop("loss") * row["tokens"] / size, "bytes": size}

    def shares(self) -> dict[str, dict[int, float]]:
        """Each share, by the rows that have it."""
        names = {name: name for name in SCORES}
        names |= {"preference_accuracy": "prefers_chosen"} if "prefers_chosen" in self.rows[0] else {}
        numbered = list(enumerate(self.rows))
        return {name: {at: float(row[key]) for at, row in numbered if key in row} for name, key in names.items()}


def compare(tuned: Speaker, base: Speaker, data: DataArguments, settings: Settings) -> Comparison:
    """All data is read before any weights, and one model is in memory at a time."""
    same_tokens, positions = base.tokenizer is tuned.tokenizer, min(tuned.positions, base.positions)
    speakers = [tuned] if same_tokens else [tuned, base]
    trained = trained_rows(tuned.saved, base.saved)
    run = (read_fingerprint(tuned.saved.folder) or {}).get("run", {}).get("settings", {})
    max_length = min(settings.max_length or max(USUAL_MAX_LENGTH, run.get("max_length", 0)), positions)
    read = partial(
        read_held_out,
        data,
        [speaker.tokenizer for speaker in speakers],
        max_length,
        settings.max_rows,
        trained.digests,
        keep_trained=settings.score_trained_rows,
        takes_images=takes_images(tuned.saved.config()),
        verdicts=run.get("objective") == "KTO",
    )
    held = with_vision_if_needed(lambda visions: read(visions=visions), lambda: [s.saved.vision() for s in speakers])
    notes, blocks = [*held.notes], list[list[int]]()
    if not same_tokens:
        notes.append("The base has another vocabulary, so each model had its own template.")
    if settings.general_text:
        if not base.tokenizer.get_vocab().items() <= tuned.tokenizer.get_vocab().items():
            raise InputError("--general_text compares perplexities, which needs a base with the model's tokenizer.")
        count = min(settings.general_blocks, settings.max_rows or settings.general_blocks)
        size = min(BLOCK_TOKENS, positions)
        blocks, left_out = read_general_text(data, settings.general_text, base.tokenizer, size, count, trained.digests)
        if left_out:
            notes.append(f"General text: {counted(left_out, 'line')} also in the training data, and so not scored.")
    limits = _answer_limits(held.cases, settings.max_new_tokens)

    scores: list[_Scores] = []
    # The base goes first, since loading it may show that it has been replaced.
    for name, speaker, at in (("base", base, -1), ("tuned", tuned, 0)):
        scores.insert(
            0, _score(name, speaker, held.cases[at], held.undesirable[at], blocks, limits, settings.batch_size)
        )
        gc.collect()

    if any(mine["tokens"] != theirs["tokens"] for mine, theirs in zip(scores[0].rows, scores[1].rows, strict=True)):
        sizes = [_answer_bytes(tuned, case) for case in held.cases[0]]
        for side in scores:
            side.count_per_byte(sizes)

    figures = {
        "format_version": FORMAT_VERSION,
        "rows": len(held.places),
        "skipped": held.skipped,
        "trained_rows": held.trained if trained.known or held.trained else None,
        "max_new_tokens": max(limits),
    }
    figures |= {"general_tokens": sum(len(block) - 1 for block in blocks)} if blocks else {}
    figures |= _judged_figures(held, *scores) if held.undesirable[0] else {}
    rows = []
    for at, (place, case) in enumerate(zip(held.places, held.cases[0], strict=True)):
        turns = [
            {"prompt": _text(tuned, turn.prompt), "reference": _text(tuned, turn.reference)} for turn in case.turns
        ]
        row = {"format_version": FORMAT_VERSION, "place": place, **turns[-1]}
        row |= {"tuned": scores[0].rows[at], "base": scores[1].rows[at]}
        if len(turns) > 1:
            sides = zip(turns, scores[0].turns[at], scores[1].turns[at], strict=True)
            row["turns"] = [turn | {"tuned": mine, "base": theirs} for turn, mine, theirs in sides]
        rows.append(row)
    for side, cases in zip(scores, (held.cases[0], held.cases[-1]), strict=True):
        turns_and_scores = zip((turn for case in cases for turn in case.turns), chain(*side.turns), strict=True)
        if any(turn.makes_calls and "tool_call_valid" not in scored for turn, scored in turns_and_scores):
            notes.append(
                "transformers cannot parse tool calls in this chat template's form, so they were scored as text. "
                'Give the tokenizer a "response_template" for figures of their own.'
            )
            break
    return Comparison(figures | _summary(*scores), rows, notes)


def _judged_figures(held: HeldOut, tuned: _Scores, base: _Scores) -> dict[str, float]:
    rows = enumerate(zip([*held.cases[0], *held.undesirable[0]], tuned.nats, base.nats, strict=True))
    gains = [(tuple(case.turns[0].prompt), at < len(held.places), theirs - mine) for at, (case, mine, theirs) in rows]
    return {"undesirable_rows": len(held.undesirable[0]), "reward_accuracy": reward_figures(gains)["reward_accuracy"]}


def _answer_limits(cases: list[list[Case]], asked: int | None) -> list[int]:
    """For each turn: a quarter over the longest reference. A very long one raises its own limit alone."""
    turns = [[turn for case in side for turn in case.turns] for side in cases]
    longest = [max(len(turn.reference) for turn in sides) for sides in zip(*turns, strict=True)]
    own = [tokens + tokens // 4 + 16 for tokens in longest]
    shared = min(max(own), _LONGEST_SHARED_LIMIT)
    return [asked or max(limit, shared) for limit in own]


def _answer_bytes(speaker: Speaker, case: Case) -> int:
    answers = ([label for label in labels if label != IGNORED] for _, labels in case.wanted)
    return max(1, sum(len(speaker.tokenizer.decode(ids, skip_special_tokens=True).encode()) for ids in answers))


def _text(speaker: Speaker, tokens: list[int]) -> str:
    text = speaker.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return shortened(text) if isinstance(tokens, WithImages) else text


def _progress(items: Iterable[_Item], total: int, title: str) -> Iterator[_Item]:
    """A bar on a terminal. A log has no bars, so it gets a line now and then, and one at the end."""
    bar, printed = tqdm(items, title, total, disable=not total), time.monotonic()
    in_a_log = bar.disable
    for done, item in enumerate(bar, 1):
        yield item
        if in_a_log and (done == total or time.monotonic() - printed > _SECONDS_BETWEEN_LINES):
            print(f"{title}, {done:,} of {total:,}", file=sys.stderr, flush=True)
            printed = time.monotonic()


def _score(
    name: str,
    speaker: Speaker,
    cases: list[Case],
    undesirable: list[Case],
    blocks: list[list[int]],
    limits: list[int],
    batch_size: int | None,
) -> _Scores:
    model = speaker.load()
    every = cases + undesirable
    losses = surprises(model, [each for case in every for each in (*case.wanted, case.rejected) if each is not None])
    rows = [_likelihood(losses, case) for case in _progress(every, len(every), f"{name}: loss")]
    nats, rows = [row["loss"] * row["tokens"] for row in rows], rows[: len(cases)]
    general = list(_progress(surprises(model, [(ids, ids) for ids in blocks]), len(blocks), f"{name}: general text"))
    if not all(map(math.isfinite, [*nats, *(loss for loss, _ in general)])):
        raise RunError(f"{speaker.saved.name} gives a loss that is not a number; `chunk-trl check` names the cause.")
    turns = [(case, turn) for case in cases for turn in case.turns]
    prompts = {at: turn.prompt for at, (_, turn) in enumerate(turns) if turn.prompt}
    room = {at: min(limits[at], speaker.positions - len(prompt)) for at, prompt in prompts.items()}
    answers = generate_all(model, prompts, room, speaker.stops, batch_size)
    by_turn = dict(_progress(answers, len(prompts), f"{name}: answers"))
    scored = (_judge(speaker, *turns[at], by_turn[at]) if at in by_turn else {} for at in range(len(turns)))
    by_row = [list(islice(scored, len(case.turns))) for case in cases]
    for row, own in zip(rows, by_row, strict=True):
        # A row counts once, by the mean of its turns: they are not independent, as the intervals need their rows to be.
        row |= own[-1]
        for key in SCORES if len(own) > 1 else ():
            if values := [turn[key] for turn in own if key in turn]:
                row[key] = fmean(values)
    return _Scores(rows, general, by_row, nats)


def _judge(speaker: Speaker, case: Case, turn: Turn, answer: Answer) -> dict[str, Any]:
    prompt, text, reference = (_text(speaker, tokens) for tokens in (turn.prompt, answer.tokens, turn.reference))
    responses = (parse_response(speaker.tokenizer, prompt, side, case.tools) for side in (text, reference))
    return {"answer": text, **turn_scores(*responses), "stopped": answer.stopped}


def _likelihood(losses: Iterator[tuple[float, int]], case: Case) -> dict[str, Any]:
    """Takes this case's losses: those of the wanted answers, and then the rejected one's."""
    total, tokens = map(sum, zip(*islice(losses, len(case.wanted)), strict=True))
    row = {"loss": total / tokens, "tokens": tokens}
    if case.rejected is None:
        return row
    margin = next(losses)[0] - total
    return row | {"margin": margin, "prefers_chosen": margin > 0}


def _summary(tuned: _Scores, base: _Scores) -> dict[str, Any]:
    summary: dict[str, Any] = {side: {"loss": None} for side in ("tuned", "base", "intervals")}

    def add(name: str, *values: Any) -> None:
        for side, value in zip(("tuned", "base", "intervals"), values, strict=True):
            summary[side][name] = value

    for (name, mine), theirs in zip(tuned.estimates().items(), base.estimates().values(), strict=True):
        add(name, mine.value, theirs.value, estimate_interval(mine, theirs))
    for (name, won), others in zip(tuned.shares().items(), base.shares().values(), strict=True):
        if both := [(won[at], others[at]) for at in won if at in others]:
            mine_won, theirs_won = zip(*both, strict=True)
            add(name, fmean(mine_won), fmean(theirs_won), share_interval(mine_won, theirs_won))
        elif name not in CALL_SCORES:
            add(name, None, None, None)
    if "preference_accuracy" in summary["tuned"]:
        pairs = zip(tuned.rows, base.rows, strict=True)
        summary["reward_accuracy"] = fmean(mine["margin"] > theirs["margin"] for mine, theirs in pairs)
    return summary
