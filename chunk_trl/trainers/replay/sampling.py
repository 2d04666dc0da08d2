"""Has the starting model write samples, and keeps its scores as it goes, so that no second pass is needed.

All samples of a batch begin alike and grow by one token a step, so none is padded, and every process makes the same
number of passes.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import cycle, islice
from typing import Any

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from chunk_trl.chunking.gradients.divergence import TOP, divergence, summarize
from chunk_trl.chunking.gradients.head import CARD_TILING, CPU_TILING
from chunk_trl.data.replay_rows import Given
from chunk_trl.errors import RunError
from chunk_trl.models.adapted import active_config
from chunk_trl.models.own_class import context_length
from chunk_trl.planner.replay import ReplayPlan
from chunk_trl.trainers.dpo.reference import scoring
from chunk_trl.trainers.replay.samples import Samples
from chunk_trl.trainers.replay.scripts import (
    PLAIN_TEXT,
    Draw,
    Script,
    Token,
    chat_frame,
    chat_script,
    text_opening,
    text_script,
)

LOOP_SPAN, LEAST_VARIETY = 4, 0.6  # a sample loops if fewer of its runs of so many tokens are distinct
MOST_DISAGREEMENT = 0.05  # nats a token, between the scores from the cache and those of a whole pass


class Author:
    """A trainer's model as the writer of samples. Every process makes the same calls, and gets the same answers."""

    def __init__(self, trainer: Any, title: str = "") -> None:
        self.model, self.args, self.title = trainer.model, trainer.args, title
        self.tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)

    def write(
        self,
        plan: ReplayPlan,
        seed: int,
        given: Sequence[Given] = (),
        *,
        with_text: bool = False,
        leaves_room: bool = False,
    ) -> Samples:
        """A chat model writes chats, and `with_text` as much plain text. Raises `RunError` if it cannot write."""
        args, parts = self.args, []
        has_virtual_tokens = getattr(active_config(self.model), "is_prompt_learning", False)
        with scoring(self.model), self.model.disable_adapter() if has_virtual_tokens else nullcontext(), _explained():
            frame = chat_frame(self.model, self.tokenizer, args.device)
            room = context_length(self.model.config) or sys.maxsize
            frame = frame if frame and len(frame.opening) + plan.length <= room else None
            length = min(plan.length, room)
            if not given:
                given = [Given("", True), *[Given("", False)] * with_text]
            rows = list(islice(cycle(self._tokenized(given, length)), plan.samples * args.world_size))
            batches = list(self._batches(rows, plan.at_once, chats=frame is not None))
            quiet = args.disable_tqdm or args.process_index > 0
            with tqdm(desc=self.title, total=len(batches) * (length - 1), unit="token", disable=quiet) as bar:
                for number, (is_chat, mine) in enumerate(batches):
                    if frame and is_chat:
                        opening = frame.opening
                        scripts = [chat_script(frame, length, ids, leaves_room=leaves_room) for ids in mine]
                    else:
                        opening, scripts = text_opening(self.tokenizer), list(map(text_script, mine))
                    own_seed = (seed + 2 * 1_000_003 * (number * args.world_size + args.process_index)) % 2**32
                    written = write_samples(self.model, opening, scripts, length - 1, own_seed, args.device, bar.update)
                    parts += gather_object([written])
            samples = Samples.joined(parts)
            _require_sound(samples, lambda: self.divergence(samples, most=1))
        return samples

    def divergence(self, samples: Samples, most: int | None = None) -> float:
        """Of the model as it is now, in nats a scored token, on the first samples or on all."""
        found = []
        with scoring(self.model):
            for ids, places in samples.rows()[:most]:
                logits = self.model(input_ids=ids[None].to(self.args.device), use_cache=False).logits[0]
                scored = places[1:] >= 0
                log_q = logits[-len(ids) : -1][scored.to(logits.device)].float().log_softmax(-1)
                tokens, log_p = (each[places[1:][scored]] for each in (samples.tokens, samples.log_probs))
                found.append(divergence(log_q.gather(1, tokens.long().to(log_q.device)).cpu(), log_p)[0])
        return gather_object([max(float(torch.cat(found).mean()), 0.0)])[0]

    def _tokenized(self, given: Sequence[Given], length: int) -> Iterator[tuple[bool, list[int]]]:
        """A long text makes several samples."""
        for text, is_question in given:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] if text else []
            for start in range(0, 1 if is_question else max(1, len(ids) - length // 2), length):
                yield is_question, ids[start : start + length]

    def _batches(
        self, rows: list[tuple[bool, list[int]]], at_once: int, *, chats: bool
    ) -> Iterator[tuple[bool, list[list[int]]]]:
        """This process's share of each batch. One that would have none repeats a row, since all must make the pass."""
        processes = self.args.world_size
        for kind in (True, False):
            alike = [ids for is_question, ids in rows if (is_question and chats) == kind]
            for start in range(0, len(alike), at_once * processes):
                batch = alike[start : start + at_once * processes]
                yield kind, batch[self.args.process_index :: processes] or batch[:1]


def plain_text(tokenizer: Any, length: int) -> Samples:
    """As one sample without scores."""
    ids = [*text_opening(tokenizer), *tokenizer(PLAIN_TEXT, add_special_tokens=False, verbose=False)["input_ids"]]
    kept = torch.tensor(ids[:length])
    return Samples(kept, kept >= 0, torch.tensor([len(kept)]), torch.zeros(0, 0), torch.zeros(0, 0))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RunError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # any model's code runs here
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise RunError(f"the starting model cannot write samples ({cause}).") from error


def _require_sound(samples: Samples, disagreement: Callable[[], float]) -> None:
    if not len(samples):
        raise RunError("all that the starting model writes goes round in loops. Give it text in replay_dataset_name.")
    if samples.log_probs[:, :TOP].isnan().any():
        raise RunError(
            "the starting model gives NaN log-probabilities. Most likely it overflows in fp16 (use bfloat16 or "
            "float32), or its weights are damaged (`chunk-trl check`)."
        )
    if not (apart := disagreement()) < MOST_DISAGREEMENT:
        raise RunError(f"the starting model scores its own sample otherwise in one pass, by {apart:.2g} nats a token.")


def write_samples(
    model: Any,
    opening: list[int],
    scripts: list[Script],
    length: int,
    seed: int,
    device: torch.device,
    after_step: Callable[[], object],
) -> Samples:
    """One sample for each script, of up to `length` tokens after the `opening`. Those that loop are left out."""
    generator, rows = torch.Generator().manual_seed(seed), len(scripts)
    written: list[list[Token]] = [[] for _ in scripts]
    fresh = ids = torch.tensor([opening], device=device).repeat(rows, 1)
    cache = None
    scores, tiling = [], CPU_TILING if device.type == "cpu" else CARD_TILING
    for script in scripts:
        next(script)
    for _ in range(length):
        output = model(input_ids=ids if cache is None else fresh, cache=cache, use_cache=True, logits_to_keep=1)
        cache = output.get("cache")
        logits, draws = output.logits[:, -1].float(), torch.rand(rows, 3, generator=generator).to(device)
        block = max(1, tiling.softmax // logits.shape[1])
        found = zip(*map(summarize, logits.split(block), draws.split(block)), strict=True)
        tokens, log_probs, drawn = (torch.cat(parts).cpu() for parts in found)
        scores.append((tokens.int(), log_probs))
        chosen = []
        for script, sample, draw in zip(scripts, written, torch.stack([drawn, tokens[:, 0]], 1).tolist(), strict=True):
            with suppress(StopIteration):
                sample.append(script.send(Draw(*draw)))
            chosen.append(sample[-1].id)
        fresh = torch.tensor(chosen, device=device)[:, None]
        ids = torch.cat([ids, fresh], 1)
        after_step()
    tokens, log_probs = (torch.stack(each, 1) for each in zip(*scores, strict=True))
    kept = [sample if _is_of_use(sample) else [] for sample in written]
    scored = torch.tensor([[token.scored for token in sample] + [False] * (length - len(sample)) for sample in kept])
    whole = [[*(Token(id, False) for id in opening), *sample] for sample in kept if sample]
    return Samples(
        torch.tensor([token.id for sample in whole for token in sample], dtype=torch.int32),
        torch.tensor([token.scored for sample in whole for token in sample], dtype=torch.bool),
        torch.tensor([len(sample) for sample in whole], dtype=torch.int32),
        tokens[scored],
        log_probs[scored],
    )


def _is_of_use(sample: Sequence[Token]) -> bool:
    runs = [tuple(id for id, _ in sample[at : at + LOOP_SPAN]) for at in range(len(sample) - LOOP_SPAN + 1)]
    return len(set(runs)) >= LEAST_VARIETY * len(runs) and any(token.scored for token in sample)
