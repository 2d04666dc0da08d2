"""What generation adds to the weights: the key-value cache, and the temporaries of reading prompts and of a token."""

from dataclasses import dataclass
from typing import Any

import torch

from chunk_trl.planner.job import Generation
from chunk_trl.planner.simulation.fake_tensors import FakeTensors
from chunk_trl.planner.simulation.work import Work

_SAMPLER_COPIES = 4  # of a token's logits in fp32: scaled, cut to the likeliest, as probabilities, and the draw's noise


@dataclass(frozen=True)
class Answering:
    """Of one call of `generate` in which every answer runs to the limit."""

    cache_bytes: int
    other_bytes: int  # at the fullest moment
    reading: Work  # one prompt
    token: Work  # the last of every answer


def trace_answering(model: Any, generation: Generation, memory: FakeTensors) -> Answering:
    """The model's own cache is measured, so sliding windows and recurrent states count as what they take."""

    def forward(rows: int, new: int, length: int, cache: Any = None) -> Any:
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[-1, 0] = rows == 1  # padding, which makes attention repeat the keys for each head
        ids = torch.ones(rows, new, dtype=torch.long)
        outputs = model(input_ids=ids, attention_mask=mask, cache=cache, use_cache=True, logits_to_keep=1)
        torch.empty(_SAMPLER_COPIES, *outputs.logits.shape)
        return outputs.cache

    rows, prompt = generation.at_once, generation.prompt_length
    length, start = prompt + generation.answer_length, memory.live
    with torch.no_grad(), memory.charging("generation"):
        reading = memory.work_of(lambda: forward(1, prompt, prompt))
        prefill = memory.growth_of(lambda: forward(generation.prompts_at_once, prompt, prompt))
        with memory.charging(""):
            cache = forward(1, length - 1, length - 1)
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
        held, memory.work = memory.live - start, Work()
        last = memory.growth_of(lambda: forward(rows, 1, length, cache))
    return Answering(held, max(last, prefill - held), reading, memory.work.copy())
