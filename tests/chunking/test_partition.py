import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.partition import matrix_shape, partition
from chunk_trl.chunking.schedule import ORDERS, ChunkPlan
from tests.tiny import tiny_model

SHAPES = st.lists(st.lists(st.integers(0, 14), max_size=3), min_size=1, max_size=8)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(SHAPES, st.floats(0, 1), st.sampled_from(["row", "column"]))
def test_chunks_are_contiguous_even_and_hold_every_weight_once(shapes, share, strategy):
    shapes = {str(number): shape for number, shape in enumerate([*shapes, [3, 2]])}
    places, total, longest = {}, 0, 1
    for name, shape in shapes.items():
        rows, columns = matrix_shape(shape)
        numbers = torch.arange(total, total := total + math.prod(shape))
        places[name] = numbers.view(rows, columns) if strategy == "row" else numbers.view(columns, rows).T
        longest = max(longest, columns if strategy == "row" else rows)
    chunk_num = max(1, round(total**share))
    chunks = partition(shapes, chunk_num, strategy)
    held = [torch.cat([places[piece.name][piece.index].flatten() for piece in chunk]).sort()[0] for chunk in chunks]
    assert len(held) == chunk_num
    assert torch.cat(held).tolist() == list(range(total))
    assert all(abs(len(chunk) - total / chunk_num) <= min(longest, total / chunk_num / 2) + 1 for chunk in held)


@pytest.mark.parametrize("strategy", ["row", "column"])
def test_thousands_of_chunks_of_a_large_model_are_whole_lines(strategy):
    shapes = {"embedding": (128256, 4096), **{f"layer{number}": (14336, 4096) for number in range(120)}}
    chunks = partition(shapes, 4000, strategy)
    sizes = [sum(piece.size for piece in chunk) for chunk in chunks]
    assert max(sizes) < 1.08 * min(sizes)
    axis = 1 if strategy == "row" else 0
    assert all(piece.shape[axis] == shapes[piece.name][axis] for chunk in chunks for piece in chunk)


@pytest.mark.parametrize("order", ORDERS)
def test_every_cycle_visits_every_chunk_for_one_interval(order):
    plan = ChunkPlan(7, 3, "row", order, "reset", 0, seed=1, steps=42, weights=70)
    first, second = ([plan.chunk_at(step) for step in range(start, start + 21)] for start in (0, 21))
    for cycle in (first, second):
        assert sorted(cycle[::3]) == list(range(7))
        assert cycle[::3] == cycle[1::3] == cycle[2::3]
    assert (first == second) == (order != "random")
    assert (first == sorted(first)) == (order == "ascending")


def test_forward_order_is_the_order_of_use_not_of_listing():
    order = forward_order(tiny_model("opt"))
    assert order[0] == "model.decoder.embed_tokens.weight"
    assert order[-2:] == ["model.decoder.final_layer_norm.weight", "model.decoder.final_layer_norm.bias"]
    assert forward_order(tiny_model())[1] == "model.layers.0.input_layernorm.weight"


def test_a_model_without_dummy_inputs_keeps_its_listed_order():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    assert forward_order(model) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert model.training
