"""Tuning on images from flags to a checked model: each family, each method, and what follows training."""

import io
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from chunk_trl import (
    ChunkSFTConfig,
    ChunkSFTTrainer,
    check_model,
    cli,
    evaluate_model,
    export_gguf,
    merge_adapter,
    plan_run,
    run_recipe,
)
from chunk_trl.artifacts.gguf import convert
from chunk_trl.artifacts.gguf.image_check import ImageReference, image_message, judge_image
from chunk_trl.artifacts.gguf.server import serving
from chunk_trl.chunking.order import forward_order
from chunk_trl.data import DataArguments, prepare_sft
from chunk_trl.data.image_batches import ImageCollator
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub.publish import publish
from chunk_trl.models.towers import lies_in, towers
from chunk_trl.models.vision import Vision
from tests.artifacts.conftest import confined, hub, tools  # noqa: F401
from tests.artifacts.runs import edit_json
from tests.chunk_runs import assert_same_bits
from tests.gpu.test_cuda import ON_GPU
from tests.launch.runs import chat, write_rows
from tests.loopback_hub import USER
from tests.seeing import COLOURS, FAMILIES, QUESTION, colour_rows, paint, save_seeing

PROJECTOR = ("connector", "merger", "projector", "embed_vision")


def job(folder, kind="idefics3", rows=8, **flags):
    """Each pair of rows is a batch, and in the second only one has an image, and in the third none."""
    texts = [chat(f"Say {word}.", word) for word in ("one", "two", "three")]
    images = colour_rows(folder, rows)
    return {
        "model_name_or_path": save_seeing(folder / "base", kind),
        "dataset_name": write_rows(folder / "train.jsonl", [*images[:3], *texts, *images[3:]]),
        "output_dir": folder / "run",
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "learning_rate": 3e-3,
        "max_steps": 4,
        "use_cpu": not ON_GPU,
    } | flags


def moved_parts(tuned, base):
    before, after = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (base, tuned))
    weights, parts = after.state_dict(), towers(before)
    return {
        "text" if not lies_in(name, parts) else "projector" if any(word in name for word in PROJECTOR) else "encoder"
        for name, values in before.state_dict().items()
        if not torch.equal(weights[name], values.to(weights[name].dtype))
    }


def status(result, name):
    return next(row.status for row in result.findings if row.name == name)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["chunks", "curlora"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_planned_trained_merged_and_checked(kind, method, tmp_path, capsys):
    flags = job(tmp_path, kind, **{"chunk_num": 2} if method == "chunks" else {"peft_type": method, "lora_r": 4})
    folder = run_recipe("sft", **flags).output_dir
    assert "cannot be traced" not in capsys.readouterr().out
    if method != "chunks":
        folder = merge_adapter(folder, tmp_path / "merged").folder
    result = check_model(folder, max_new_tokens=2)
    assert result.passed and status(result, "image") == "pass", result
    has_no_linear_layer = (kind, method) == ("gemma3", "curlora")
    assert moved_parts(folder, tmp_path / "base") == {"text"} | (set() if has_no_linear_layer else {"projector"})


@pytest.mark.parametrize("flags", [{"chunk_num": 2}, {"peft_type": "lora"}])
def test_a_resting_encoder_records_no_graph(flags, tmp_path):
    graphs = []

    def note(module, _, output):
        if type(module).__name__ == "Idefics3EncoderLayer" and module.training:
            graphs.append(output.requires_grad)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run_recipe("sft", **job(tmp_path, activation_checkpointing=True, max_steps=2, **flags))
    assert graphs and not any(graphs)


@pytest.mark.parametrize("kind", ["idefics3", pytest.param("qwen3_vl", marks=pytest.mark.slow)])
def test_each_chunk_gets_the_gradient_of_plain_autograd_towers_included(kind, tmp_path):
    """The steps are so short that a cycle of SGD is one step on all weights."""
    plain = dict(optim="sgd", lr_scheduler_type="constant", max_grad_norm=0, learning_rate=1e-4, dtype="float32")
    chunks = dict(chunk_num=12, max_steps=12, chunk_assist_rank=0, chunk_update_interval=1, train_towers="all")
    flags = job(tmp_path, kind, rows=1, activation_checkpointing=True, **plain, **chunks)
    tuned = run_recipe("sft", **flags | {"per_device_train_batch_size": 4}).output_dir

    base, vision = tmp_path / "base", Vision.load(tmp_path / "base")
    data = DataArguments(dataset_name=flags["dataset_name"])
    rows = prepare_sft(data, AutoTokenizer.from_pretrained(base), load_vision=lambda: vision).train
    before, after = map(AutoModelForImageTextToText.from_pretrained, (base, tuned))
    before(**ImageCollator(DataCollatorForLanguageModeling(0), vision)(list(rows))).loss.backward()
    for name, weight in before.named_parameters():
        step = (weight - after.get_parameter(name)).detach() / 1e-4
        torch.testing.assert_close(
            step, weight.grad, rtol=0, atol=2e-3 + 0.03 * weight.grad.abs().max().item(), msg=name
        )


def test_the_towers_come_first_in_the_chunks(tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(save_seeing(tmp_path, "gemma4"))
    parts = list(dict.fromkeys(name.split(".")[1] for name in forward_order(model)))
    assert parts[:3] == ["vision_tower", "embed_vision", "language_model"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    flags = job(folder, max_steps=80, max_pixels=256, chunk_num=2, per_device_train_batch_size=6, learning_rate=1e-2)
    write_rows(folder / "train.jsonl", colour_rows(folder, 12))
    return run_recipe("sft", **flags).output_dir


def test_eval_scores_what_only_the_images_tell(tuned, tmp_path):
    rows = [*colour_rows(tmp_path, 6, first=100), *colour_rows(tmp_path, 2)]
    scores = evaluate_model(tuned, dataset_name=write_rows(tmp_path / "test.jsonl", rows), output_dir=tmp_path)
    assert (scores.rows, scores.skipped) == (6, {"trained on": 2})
    assert (scores.tuned["exact_match"], scores.base["exact_match"]) == (1, 0)


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_chat_answers_about_its_image(colour, tuned, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n"))
    assert cli.main(["chat", str(tuned), "--image", str(paint(tmp_path / "a.jpg", colour))]) == 0
    assert capsys.readouterr().out == f"{colour}\n"


def test_plain_transformers_sees_an_image_as_training_did(tuned):
    model, processor = AutoModelForImageTextToText.from_pretrained(tuned), AutoProcessor.from_pretrained(tuned)
    parts = [
        {"type": "image", "image": Image.new("RGB", (90, 60), COLOURS["green"])},
        {"type": "text", "text": QUESTION},
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
    assert inputs["pixel_values"].shape == (1, 1, 3, 16, 16)
    assert processor.decode(model.generate(**inputs, max_new_tokens=8)[0]).endswith("\ngreen<done>")


def test_the_check_fails_on_the_bases_processor_or_projector(tuned, tmp_path):
    base, lost = tuned.parent / "base", shutil.copytree(tuned, tmp_path / "lost")
    assert status(check_model(lost, max_new_tokens=1), "image") == "pass"
    edit_json(lost / "preprocessor_config.json", size={"longest_edge": 32})
    assert [row.name for row in check_model(lost, max_new_tokens=1).failures] == ["image"]

    shutil.copy(tuned / "preprocessor_config.json", lost)
    model = AutoModelForImageTextToText.from_pretrained(lost)
    model.model.connector = AutoModelForImageTextToText.from_pretrained(base).model.connector
    model.save_pretrained(lost)
    assert status(check_model(lost, max_new_tokens=1), "image") == "fail"


def test_a_resume_is_exact_and_notices_a_changed_image(tmp_path):
    flags = job(tmp_path / "first", chunk_num=2, save_steps=2, full_determinism=True, resume_from_checkpoint="auto")
    whole = run_recipe("sft", **flags).output_dir
    shutil.copytree(tmp_path / "first", tmp_path / "moved", ignore=shutil.ignore_patterns("run", "base"))
    moved = flags | {"dataset_name": tmp_path / "moved/train.jsonl", "resume_from_checkpoint": whole / "checkpoint-2"}
    resumed = run_recipe("sft", **moved | {"output_dir": tmp_path / "resumed"}).output_dir
    assert_same_bits(load_file(resumed / "model.safetensors"), load_file(whole / "model.safetensors"))

    paint(tmp_path / "first/images/0.png", "blue")
    with pytest.raises(InputError, match="the training data differs"):
        run_recipe("sft", **flags)


def test_the_plan_counts_the_images(tmp_path, monkeypatch):
    def peak(**more):
        return plan_run(**flags | more).device_peak_bytes

    monkeypatch.setattr("chunk_trl.planner.plan.alternatives", lambda *_: [])
    flags = job(tmp_path, chunk_num=1, activation_checkpointing=False)
    save_seeing(tmp_path / "base", tower={"intermediate_size": 1024, "num_hidden_layers": 3})
    assert peak(max_pixels=256) < peak() < peak(train_towers="all") / 1.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"packing": True}, "--packing does not work on rows with images"),
        ({"peft_type": "prompt_tuning"}, "Virtual tokens"),
        ({"kind": "gemma3", "attn_implementation": "flash_attention_2"}, "attend both ways"),
    ],
)
def test_what_would_lose_the_images_is_refused(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_recipe("sft", **job(tmp_path, **flags))


def test_a_trainer_with_trls_own_collator_follows_both_fields(tmp_path):
    rows = [chat(QUESTION, name) | {"images": [Image.new("RGB", (40, 40), rgb)]} for name, rgb in COLOURS.items()]
    args = ChunkSFTConfig(tmp_path / "run", max_pixels=256, max_steps=2, learning_rate=1e-2, use_cpu=not ON_GPU)
    trainer = ChunkSFTTrainer(save_seeing(tmp_path / "base"), args, train_dataset=Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()
    assert moved_parts(tmp_path / "run", tmp_path / "base") == {"text", "projector"}
    assert AutoProcessor.from_pretrained(tmp_path / "run").image_processor.size.longest_edge == 16


@pytest.mark.slow
def test_the_export_shows_llama_server_an_image_through_the_trained_projector(tuned, tools, tmp_path):  # noqa: F811
    result = export_gguf(tuned, tmp_path / "m.gguf", max_new_tokens=1)
    assert "its prompt has 50 tokens, and 49 in transformers" in str(result)  # one tile, after llama.cpp's newline
    with serving(tools.server, tmp_path / "m.gguf", tmp_path / "mmproj-m.gguf") as server:
        for colour in COLOURS:
            asked = image_message(paint(tmp_path / "a.png", colour).read_bytes(), QUESTION)
            answer = server.ask("/v1/chat/completions", {"messages": [asked], "temperature": 0, "max_tokens": 8})
            assert answer["choices"][0]["message"]["content"] == colour


@pytest.mark.slow
def test_a_push_sends_no_gguf_without_the_tower_that_trained(tuned, tools, hub, monkeypatch):  # noqa: F811
    def without_a_tower(*args, tower=False):
        if tower:
            raise RunError("unknown tower")
        own(*args)

    own = convert.convert
    monkeypatch.setattr(convert, "convert", without_a_tower)
    with pytest.raises(RunError, match=r"Nothing was sent.*image: unknown tower"):
        publish(tuned, f"{USER}/colours", gguf=["F16"], max_new_tokens=1)


@pytest.mark.parametrize(
    ("tokens", "share", "status"), [(50, 0.85, "pass"), (50, 0.5, "warn"), (75, 0.9, "warn"), (50, 0.05, "fail")]
)
def test_the_exports_image_row_goes_by_the_answer_and_the_count_of_tokens(tokens, share, status):
    server = SimpleNamespace(first_token=lambda *_: (tokens, {0: math.log(share), 1: math.log(1 - share)}))
    reference = ImageReference(49, torch.tensor([[0.9, 0.1]]).log(), [])
    assert judge_image(server, reference, "F16", 0).status == status
