"""Cards and hosts with little room, which only the rehearsal card can be made into.

The model has Llama-3-8B's layers and proportions at a 64th of the width, so all memory is scaled by 64 squared.
"""

import io
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_utils

from chunk_trl import CURLoRAConfig, check_model, cli, evaluate_model
from chunk_trl.artifacts import placement
from chunk_trl.artifacts.saved import find_model
from chunk_trl.chunking.offload import pinned
from chunk_trl.chunking.streaming.stream import stream_of
from chunk_trl.evaluation.answers import generate_all, surprises
from tests.artifacts.runs import adapter_run, chat_tokenizer, finish, logits, save_base
from tests.chunk_runs import assert_same_bits
from tests.gpu.test_cuda import on_host
from tests.gpu.test_streaming import files_stream_as_to_a_card, trained  # noqa: F401
from tests.launch.runs import chat, write_rows

GIB = 2**30 // 64**2
SHAPE = dict(hidden_size=64, intermediate_size=224, vocab_size=2004, num_attention_heads=4, num_key_value_heads=1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    base = save_base(folder / "base", dtype=torch.bfloat16, layers=32, **SHAPE)
    finish(AutoModelForCausalLM.from_pretrained(base), chat_tokenizer(), folder / "whole", 0.005)
    config = CURLoRAConfig(r=1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    adapter = adapter_run(folder, config, base=base, size=0.05).folder
    rows = write_rows(folder / "rows.jsonl", [chat("a?", "y"), chat("b?", "no")])
    return SimpleNamespace(base=base, whole=folder / "whole", adapter=adapter, rows=rows)


@pytest.fixture
def card_of(limits, monkeypatch):
    """A card of so many GiB, of which the context and the desktop take one, in a host with 12 of 16 GiB free.

    Activations shrink only with the width, and not with its square. So the card has 64 times their share, as slack that
    `placement` cannot give to weights.
    """
    slack, memory = 16 * GIB, psutil.virtual_memory()._replace(total=16 * GIB, available=12 * GIB)
    monkeypatch.setattr(placement, "WORKING_BYTES", GIB + slack)
    monkeypatch.setattr(placement, "LARGE_BYTES", 2 * GIB)
    monkeypatch.setattr(placement, "psutil", SimpleNamespace(virtual_memory=lambda: memory))
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", lambda *_: None)  # it wants a card of 1.2 GiB
    load, loaded = placement.load_placed, []

    def noting(*args, **kwargs):
        before, pinned_before = limits.used.value, limits.pinned.value
        model, *rest = load(*args, **kwargs)
        assert model.device.type == "cuda" and limits.pinned.value - pinned_before < 8 * GIB
        kind = "4-bit" if getattr(model, "hf_quantizer", None) else "streamed" if stream_of(model) else "card"
        loaded.append((kind, (limits.used.value - before) / GIB))
        return model, *rest

    for module in ("chunk_trl.artifacts.saved", "chunk_trl.artifacts.check.observe"):
        monkeypatch.setattr(f"{module}.load_placed", noting)

    def insert(gib):
        limits.capacity.value = limits.used.value + (gib - 1) * GIB + slack
        return loaded

    return insert


def talk(monkeypatch, *flags):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a?\n"))
    assert cli.main(["chat", *map(str, flags), "--max_new_tokens", "2"]) == 0


@pytest.mark.parametrize("gib", [8, 12, 24])
@pytest.mark.parametrize("kind", ["whole", "adapter"])
def test_chat_eval_and_check_of_an_8b_run_on_the_card(kind, gib, runs, card_of, monkeypatch, capsys, tmp_path):
    loaded, folder = card_of(gib), getattr(runs, kind)
    talk(monkeypatch, folder)
    assert ("only in 4 bits" in capsys.readouterr().err) == (gib < 24)
    scores = evaluate_model(folder, dataset_name=runs.rows, base=runs.base, max_new_tokens=1, output_dir=tmp_path)
    assert scores.tuned["loss"] != scores.base["loss"]
    result = check_model(folder, prompts=["a?"], max_new_tokens=1)
    statuses = {finding.name: finding.status for finding in result.findings}
    assert result.passed and (statuses["fingerprint"], statuses["update"]) == ("pass", "pass"), str(result)
    assert [how for how, _ in loaded] == (["card"] * 4 if gib == 24 else ["4-bit", *["streamed"] * 3])
    assert max(size for _, size in loaded) <= gib - 1.5  # the slack may not hide a card that is too full


def test_a_model_and_its_base_share_a_24_gb_card_in_the_same_precision(runs, card_of, monkeypatch):
    loaded = card_of(24)
    talk(monkeypatch, runs.whole, "--compare", "--base", runs.base)
    assert [how for how, _ in loaded] == ["4-bit", "4-bit"]


def test_streamed_weights_travel_once_for_many_rows_and_score_them_alike(runs, card_of):
    rows = [
        (ids, [-100] * (1 + len(ids) % 3) + ids[1 + len(ids) % 3 :]) for ids in (list(range(3, n)) for n in (8, 12, 9))
    ]
    wanted = list(surprises(find_model(runs.whole).load(), rows))
    card_of(8)
    model = find_model(runs.whole).in_precision(False).load()
    stream = stream_of(model)
    assert list(surprises(model, rows)) == [(pytest.approx(loss, rel=1e-3), count) for loss, count in wanted]
    prompts = {at: [3 + at] for at in range(17)}
    assert len(dict(generate_all(model, prompts, dict.fromkeys(prompts, 1), [2], None))) == 17
    assert stream.traffic.fetched_bytes < 2.2 * stream.streamed_bytes


def test_a_card_with_no_room_leaves_the_model_on_the_cpu_and_says_so(tmp_path, limits, capsys):
    run = adapter_run(tmp_path)
    limits.capacity.value = limits.used.value + 1000
    assert torch.equal(logits(find_model(run.folder).load()), logits(run.model))
    assert "runs on the CPU" in capsys.readouterr().err


def test_streaming_goes_on_unpinned_where_the_host_refuses(tmp_path, limits, monkeypatch):
    settings = dict(activation_checkpointing_kwargs={"offload": True}, max_steps=2)
    wanted = on_host(trained(tmp_path, "device", max_steps=2))
    limits.pinnable.value = limits.pinned.value + 100_000
    with pytest.warns(UserWarning, match="will not pin"):
        model = trained(tmp_path, "cpu", **settings)
    assert_same_bits(on_host(model), wanted)
    assert not any(weight.on_host().is_pinned() for weight in model.parameters() if weight.ndim > 1)

    # Files are never pinned, so here the first to be refused are activations or a chunk's state.
    monkeypatch.setattr(pinned, "refused", False)
    monkeypatch.setattr(pinned, "SMALL", 0)
    limits.pinnable.value = limits.pinned.value + 8000
    with pytest.warns(UserWarning, match="will not pin"):
        assert_same_bits(on_host(trained(tmp_path, "disk", **settings)), wanted)
