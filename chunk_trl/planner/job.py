"""What is to be planned: the training job, and the machine that it is to run on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from chunk_trl.chunking.assist.choice import AUTO_DEPTH, AssistRank, assist_rank
from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.models.own_class import AutoLanguageModel
from chunk_trl.planner.objective import SFT, ObjectiveShape
from chunk_trl.planner.replay import ENOUGH_TOKENS, ReplayPlan, plan_replay

GIB = 2**30
SHARDING_ENGINES = ("zero1", "zero2", "zero3", "fsdp2")
ENGINES = ("single", "ddp", *SHARDING_ENGINES)


@dataclass(frozen=True, eq=False)
class RowOfImages:
    """The tokens of one row's images, and what the processor gives for them. Of floats, only the shape is kept."""

    ids: list[int]
    inputs: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Batch:
    """A batch that one device sees. The objective says how many sequences a row has."""

    rows: int
    length: int
    target_length: int = 0  # of an encoder-decoder model
    flattened: bool = False  # the rows are joined into one, without padding
    scored: float = 1.0  # the share of its places that the loss is taken on
    images: RowOfImages | None = None  # that each row has


@dataclass(frozen=True)
class Generation:
    """The answers that one device generates for a step or for several, `at_once` of them together."""

    answers: int
    at_once: int
    group: int  # answers to one prompt
    prompt_length: int  # the longest
    answer_length: int  # the limit
    per_step: float = 1.0  # how often that is done
    held_out: int = 0  # prompts, each of which is answered in every evaluation
    is_scored: bool = False  # each micro-batch also goes through a model without gradients

    @property
    def prompts_at_once(self) -> int:
        return self.at_once if self.held_out else min(self.at_once, math.ceil(self.at_once / self.group))


@dataclass(frozen=True)
class Teacher:
    """A frozen model that scores each batch too."""

    config: Any
    dtype: torch.dtype | None = None  # as it was asked for
    bits: float | None = None
    trust_remote_code: bool = False
    is_on_card: bool = False  # already, so that the card's free memory leaves it out

    def dtype_under(self, autocast: torch.dtype | None) -> torch.dtype:
        """Without autocast it stays as it is stored, which is half the memory of an fp32 student's type."""
        stored = self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32
        return self.dtype or autocast or stored


@dataclass(frozen=True)
class Job:
    """A field that may be None is then left to the planner."""

    config: Any
    batch: Batch  # the largest
    steps: int
    tokens_per_step: int  # on one device, on average
    held_out: Batch | None = None
    usual: Batch | None = None  # the average batch, if it is not the largest
    scored_batches: float = 0  # usual batches' worth of evaluations and of a reference pass, in the whole run
    evaluations: int = 0
    objective: ObjectiveShape = SFT
    build: Callable[..., Any] = AutoLanguageModel.from_config
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    attention: str | None = None
    frozen: frozenset[str] = frozenset()  # weights, by name
    freeze_layers: tuple[str, ...] = ()  # as the flag gives them; they apply to an adapter too
    train_towers: str = "none"
    dropout: bool = True
    adapter: Any = None  # a PEFT config
    bits: float | None = None  # that a weight of a quantized linear layer takes, with its share of the scales
    reference_model: bool = False
    streams_reference: bool = False  # a frozen twin of the model is read from its files, layer by layer
    generation: Generation | None = None
    teachers: tuple[Teacher, ...] = ()
    streams_teacher: bool = False
    optimizer: str = "adamw_torch_fused"
    accumulation: int = 1
    checkpoints: int = 0  # the most that are on the disk at once
    chunked: bool = True
    chunk_num: int | None = None
    interval: int | None = None
    state: str | None = None
    strategy: str = "row"
    assist_rank: AssistRank = 0  # as it was asked for
    suits_full_assist: bool = False
    depth: float = AUTO_DEPTH  # with the full-rank assist
    batch_tokens: int | None = 0  # with that assist, the most in one pass; 0 leaves the micro-batches as they are
    pass_rows: int = 0  # the planner's answer to that: so many of the longest rows make a pass
    kept_layers: int = 0  # the planner's: the top layers that activation checkpointing leaves out
    checkpointing: bool | None = None
    checkpointing_options: dict[str, Any] = field(default_factory=dict)
    weights: str = DEVICE  # where they rest
    kept_bytes: int = 0  # if they stream: those at the top that stay on the device
    replay_share: float | str = 0  # as it was asked for
    must_replay: bool = False  # even if the run is too short to pay for it
    on_gpu: bool = False
    devices: int = 1

    @cached_property
    def replay(self) -> ReplayPlan | None:
        return plan_replay(self)

    def tokens_in_pass(self, rows: int, replay: ReplayPlan | None) -> int:
        """With so many of the longest rows. A step that is one small pass makes room for its replayed samples."""
        own = rows * self.row_tokens
        rides = replay and rows == self.rows_per_step and own + replay.tokens <= ENOUGH_TOKENS
        return own + replay.room if replay and rides else own

    @property
    def replay_pass(self) -> Batch | None:
        """The replayed samples, if the user's rows leave no room for them."""
        room = self.passes * self.tokens_in_pass(self.pass_rows or self.batch.rows, self.replay)
        if not (self.replay and self.replay.tokens) or self.tokens_per_step + self.replay.tokens <= room:
            return None
        rows = max(1, round(self.replay.tokens / self.replay.length))
        return Batch(rows, max(self.replay.length, round(self.replay.tokens / rows)))

    @property
    def method(self) -> str:
        if self.adapter is not None:
            return self.adapter.peft_type.value.lower()
        return "chunks" if self.chunked else "dense"

    @property
    def can_stream(self) -> bool:
        return not (self.bits or self.reference_model) and (self.chunked or self.adapter is not None)

    @property
    def rows_per_step(self) -> int:
        return self.batch.rows * self.accumulation

    @property
    def row_tokens(self) -> int:
        """In the longest row."""
        return self.batch.length * self.objective.sequences

    @property
    def largest_pass(self) -> Batch:
        rows = self.pass_rows or self.batch.rows
        added = self.tokens_in_pass(rows, self.replay) - rows * self.row_tokens
        return replace(self.batch, rows=rows, length=self.batch.length + added // rows)

    @property
    def passes(self) -> int:
        """Through the model, in an average step."""
        if not self.pass_rows:
            return self.accumulation
        return min(self.rows_per_step, math.ceil(self.tokens_per_step / (self.pass_rows * self.row_tokens)))

    @property
    def usual_pass(self) -> Batch:
        usual = self.usual or self.batch
        rides = self.replay.tokens if self.replay and not self.replay_pass else 0
        if not (self.pass_rows or rides):
            return usual
        rows = math.ceil(self.rows_per_step / self.passes)
        tokens = min(usual.length, self._mean_length()) * self.rows_per_step + int(rides)
        return replace(usual, rows=rows, length=max(2, tokens // (rows * self.passes)))

    def one_row_at_a_time(self, rows_per_step: int) -> "Job":
        return replace(
            self,
            batch=replace(self.batch, rows=1),
            usual=self.usual and replace(self.usual, rows=1, length=self._mean_length()),
            accumulation=rows_per_step,
            scored_batches=self.scored_batches * self.batch.rows,
        )

    def in_batches_of(self, rows: int, accumulation: int) -> "Job":
        single = self.one_row_at_a_time(accumulation)
        usual = single.usual and self.usual and replace(self.usual, rows=rows)
        scored = single.scored_batches / rows
        larger = replace(single, batch=replace(self.batch, rows=rows), usual=usual, scored_batches=scored)
        return single if rows == 1 else larger

    def in_least_batches(self, rows_per_step: int) -> "Job":
        rows = self.objective.fewest_rows
        return self.in_batches_of(rows, math.ceil(rows_per_step / rows))

    def of_teacher(self, teacher: Teacher) -> "Job":
        """With the teacher as its model."""
        build = partial(AutoLanguageModel.from_config, trust_remote_code=teacher.trust_remote_code)
        model = {"config": teacher.config, "dtype": teacher.dtype_under(self.autocast), "bits": teacher.bits}
        return replace(self, **model, build=build, adapter=None, frozen=frozenset(), freeze_layers=(), teachers=())

    def answering(self, at_once: int) -> "Job":
        return replace(self, generation=self.generation and replace(self.generation, at_once=at_once))

    def _mean_length(self) -> int:
        return max(2, self.tokens_per_step // (self.rows_per_step * self.objective.sequences))

    def assist_rank_with(self, chunk_num: int) -> AssistRank:
        adapter = self.adapter is not None
        return assist_rank(self.assist_rank, chunk_num, adapter=adapter, suits_full=self.suits_full_assist)


@dataclass(frozen=True)
class Machine:
    """`gpu_bytes` is what the run can have of one card's memory, or None for a run on the CPU."""

    host_bytes: float
    gpu_bytes: int | None = None
    engine: str = "single"
    devices: int = 1
    devices_per_host: int = 1
    device: str = "cpu"  # the one that is here to be timed

    @property
    def on_gpu(self) -> bool:
        return self.gpu_bytes is not None

    @property
    def sharded(self) -> bool:
        return self.engine in SHARDING_ENGINES


def gib(size: float) -> str:
    return f"{math.ceil(size / 2**20)} MiB" if 0 < size < GIB / 10 else f"{size / GIB:,.2f} GiB"
