"""How much a run replays, and how many samples the starting model writes for that. Arithmetic only.

Time is counted in trained tokens, from constants, so that a command always gets the same answer.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chunk_trl.chunking.assist.choice import AUTO
from chunk_trl.chunking.streaming.units import DEVICE

if TYPE_CHECKING:
    from chunk_trl.planner.job import Job

PASS_COST = 256  # the tokens that take as long as the full-rank assist's visit to the weights
ENOUGH_TOKENS = 2048  # in a pass, to leave that visit a small share of the time
MOST_SHARE = 0.5
WEIGHT = 0.3  # of the mean divergence beside the mean loss, at the usual share
# Shares of the run's own time. What the sampling leaves of the first goes to the steps, up to the second.
ALL_TIME, STEP_TIME, SAMPLING_TIME, SHRINKING_TIME, PROBE_TIME = 0.19, 0.15, 0.08, 0.04, 0.03
CPU_SHRINK, CARD_SHRINK = 40, 250  # the tokens that take as long as shrinking every weight's change
ADAPTER_SHRINK = 0.05  # an adapter's, as a share of that
SHORTEST, LONGEST = 32, 128  # tokens that are written for a sample
FEWEST_SAMPLES, MOST_SAMPLES, MOST_AT_ONCE = 16, 2048, 128
PROBE_SAMPLES, SHORTEST_PROBE, LONGEST_PROBE = 8, 24, 64
TEXT_TOKENS, SHORTEST_SHRUNK_RUN = 256, 700  # a fixed text stands in for the samples of a short run
OPENING = 32  # tokens allowed for what a chat template puts first
# To write one token in each of n samples takes as long as training on a floor + n * WRITTEN_TOKEN tokens.
WRITTEN_TOKEN, CPU_FLOOR, STREAMED_CPU_FLOOR, CARD_FLOOR = 0.6, 14, 64, 96
_WEIGHTS_AT_CARD_FLOOR = 7e9  # a smaller model waits longer for its kernels' launches than for their arithmetic
_LEAST_CACHE_BYTES = 2**28
_HELD_PER_WIDTH = 24  # hidden states that a training pass holds for a token at least, beside one for each layer


@dataclass(frozen=True)
class ReplayPlan:
    tokens: float  # replayed in a step, on one device
    weight: float
    length: int  # tokens that are written for a sample
    samples: int  # that one device writes
    at_once: int
    shrinks_every: int = 0  # steps

    @property
    def room(self) -> int:
        """The most tokens that a step's samples take."""
        return math.ceil(self.tokens / self.length) * (self.length + OPENING)

    def share_beside(self, own_tokens: int) -> float:
        """Of all the tokens of a step."""
        return self.tokens / (self.tokens + own_tokens)


def plan_replay(job: Job) -> ReplayPlan | None:
    """Left to us, a run that is too short to pay for the sampling is only shrunk, and a shorter one not even that."""
    if not job.replay_share or job.batch.images or getattr(job.adapter, "is_prompt_learning", False):
        return None
    own, budget = job.tokens_per_step, SAMPLING_TIME * job.steps * job.tokens_per_step
    tokens = _auto_tokens(own, STEP_TIME) if job.replay_share == AUTO else _tokens_at(own, float(job.replay_share))
    affordable = budget / _sampling_cost(job, FEWEST_SAMPLES, 1)
    if affordable < SHORTEST and job.replay_share == AUTO and not job.must_replay:
        every = _shrinks_every(job) * (job.steps * own >= SHORTEST_SHRUNK_RUN)
        return ReplayPlan(0, 0, TEXT_TOKENS, 0, 1, every) if every else None
    length = int(max(SHORTEST, min(LONGEST, affordable, 2 * tokens)))
    at_once = _most_at_once(job, length)
    samples = min(MOST_SAMPLES // job.devices, math.ceil(job.steps * tokens / length / 2))  # each is met twice at least
    while samples > FEWEST_SAMPLES and _sampling_cost(job, samples, length, at_once) > budget:
        samples -= 1
    samples = max(samples, FEWEST_SAMPLES)
    weight = WEIGHT * tokens / own / STEP_TIME
    if job.replay_share == AUTO:
        spent = min(1.0, _sampling_cost(job, samples, length, at_once) / budget) * SAMPLING_TIME
        tokens, weight = _auto_tokens(own, min(STEP_TIME, ALL_TIME - spent)), WEIGHT
    return ReplayPlan(tokens, weight, length, samples, min(at_once, samples), _shrinks_every(job))


def _shrinks_every(job: Job) -> int:
    """Never for streamed weights, which would all have to travel once more."""
    cost = (CARD_SHRINK if job.on_gpu else CPU_SHRINK) * (1 if job.adapter is None else ADAPTER_SHRINK)
    every = max(1, math.ceil(cost / SHRINKING_TIME / job.tokens_per_step))
    return every if job.weights == DEVICE or job.adapter is not None else 0


def probe_length(job: Job) -> int:
    affordable = PROBE_TIME * job.steps * job.tokens_per_step / _sampling_cost(job, PROBE_SAMPLES, 1)
    return int(max(SHORTEST_PROBE, min(LONGEST_PROBE, affordable)))


def sampling_steps(job: Job) -> float:
    """The training steps that take as long as the sampling."""
    plan = job.replay
    return _sampling_cost(job, plan.samples, plan.length, plan.at_once) / job.tokens_per_step if plan else 0.0


def sampling_bytes(job: Job) -> int:
    """The key-value cache, and the logits of one token for each sample."""
    return job.replay.at_once * _sample_bytes(job, job.replay.length) if job.replay else 0


def _tokens_at(own: int, share: float) -> float:
    return own * share / (1 - share)


def _auto_tokens(own: int, time: float) -> float:
    """Where the user's rows fill their passes, the samples need one more, which comes out of their time."""
    if own * (1 + time) <= ENOUGH_TOKENS:
        return own * time
    return max(LONGEST / 2, min(own * time, (own + PASS_COST * math.ceil(own / ENOUGH_TOKENS)) * time - PASS_COST))


def _sampling_cost(job: Job, samples: int, length: int, at_once: int = MOST_AT_ONCE) -> float:
    return length * (math.ceil(samples / at_once) * _floor(job) + samples * WRITTEN_TOKEN)


def _floor(job: Job) -> float:
    if not job.on_gpu:
        return CPU_FLOOR if job.weights == DEVICE else STREAMED_CPU_FLOOR
    layers, width = _size(job, "num_hidden_layers"), _size(job, "hidden_size")
    launches = CARD_FLOOR * _WEIGHTS_AT_CARD_FLOOR / (13 * layers * width**2) if job.weights == DEVICE else math.inf
    return max(CARD_FLOOR, min(launches, job.tokens_per_step / 3))  # a training step waits in the same way


def _most_at_once(job: Job, length: int) -> int:
    """So many that their cache takes no more memory than a training pass will."""
    states = (_size(job, "num_hidden_layers") + _HELD_PER_WIDTH) * _size(job, "hidden_size") * job.dtype.itemsize
    room = max(_LEAST_CACHE_BYTES, states * min(ENOUGH_TOKENS, job.tokens_per_step))
    return max(1, min(MOST_AT_ONCE, room // _sample_bytes(job, length)))


def _sample_bytes(job: Job, length: int) -> int:
    heads = _size(job, "num_attention_heads")
    width = _size(job, "num_key_value_heads", heads) * _size(job, "head_dim", _size(job, "hidden_size") // heads)
    cache = 2 * _size(job, "num_hidden_layers") * width * (length + OPENING) * job.dtype.itemsize
    return cache + 4 * _size(job, "vocab_size")


def _size(job: Job, name: str, otherwise: int = 1) -> int:
    value = getattr(job.config.get_text_config(), name, None)
    return value if isinstance(value, int) and value else otherwise
