"""From the command line, on models of current architectures: what comes out is what went in, with other values."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, check_model, cli, merge_adapter
from chunk_trl.artifacts.check import check_model as check
from chunk_trl.artifacts.check.observe import observe
from chunk_trl.launch import model as loading
from chunk_trl.trainers import model_setup
from tests.current import CURRENT, TOWER_WORDS, assert_base_with_other_values, save_current
from tests.launch.runs import Job, write_rows

METHODS = ("", "--peft_type lora", "--peft_type curlora")
# Each model with one method, and each method with a dense model, a tower and a mixture.
DIAGONAL = [(kind, METHODS[index % 3]) for index, kind in enumerate(CURRENT)]


@pytest.fixture(autouse=True)
def check_in_this_process(monkeypatch):
    def look(request):
        return json.loads(json.dumps(observe(json.loads(json.dumps(request)))))

    monkeypatch.setattr(check, "observe_in_fresh_process", look)


def job_on(folder, kind):
    job = Job(folder)
    job.model = str(save_current(folder / kind, kind))
    return job


def result_of(job):
    """The run's model, merged if need be, once it has passed the check."""
    folder = job.out
    if (folder / "adapter_config.json").exists():
        folder = merge_adapter(folder, job.folder / "merged").folder
    assert (checked := check_model(folder, max_new_tokens=1)).passed, checked
    return folder


@pytest.mark.parametrize(("kind", "method"), [*DIAGONAL, ("llama4", METHODS[2])])
def test_a_model_comes_out_as_it_went_in(tmp_path, capsys, kind, method):
    job = job_on(tmp_path, kind)
    assert job.run(f"--max_steps 2 {method}") == 0
    changed = assert_base_with_other_values(result_of(job), tmp_path / kind)
    assert any(".experts." in key for key in changed) == (kind in ("qwen3_moe", "gpt_oss", "llama4", "qwen3_5_moe"))
    printed = capsys.readouterr().out
    assert ("\ntowers " in printed) == ("vision_config" in CURRENT[kind])
    assert ("% of the language model's weights" in printed) == bool(method)


def run_other(job, command, flags):
    pair = command == "dpo"
    rows = [{"question": f"{at}?", "chosen": "yes", "rejected": "no"} if pair else {"text": "so " * 9} for at in "abcd"]
    job.train = job.held_out = write_rows(job.folder / "rows.jsonl", rows)
    return cli.main([command, *job.argv(f"--max_steps 2 --max_length 32 {flags}")])


@pytest.mark.parametrize(("command", "kind"), [("dpo", "qwen3_5"), ("pretrain", "mistral3")])
def test_the_other_recipes_save_a_whole_model_too(tmp_path, command, kind):
    job = job_on(tmp_path, kind)
    assert run_other(job, command, "--chunk_num 2") == 0
    assert_base_with_other_values(result_of(job), tmp_path / kind)


@pytest.mark.parametrize(
    ("kind", "saved"), [("qwen3_5", "Qwen3_5ForCausalLM"), ("mistral3", "Mistral3ForConditionalGeneration")]
)
def test_a_multimodal_config_trains_from_scratch_without_towers_if_it_can(tmp_path, kind, saved):
    job = job_on(tmp_path, kind)
    assert run_other(job, "pretrain", "--from_scratch") == 0
    assert json.loads((result_of(job) / "config.json").read_text())["architectures"] == [saved]


def test_a_trainer_given_a_path_aims_its_adapter_and_saves_a_whole_model(tmp_path):
    base = save_current(tmp_path / "base", "qwen3_5")
    tokenizer = AutoTokenizer.from_pretrained(base)

    def trainer(**options):
        args = ChunkSFTConfig(tmp_path / "out", use_cpu=True, bf16=False, max_steps=1, save_strategy="no")
        rows = Dataset.from_dict({"text": ["one two", "three"]})
        return ChunkSFTTrainer(str(base), args, train_dataset=rows, processing_class=tokenizer, **options)

    adapted = [name for name, _ in trainer(peft_config=LoraConfig()).model.named_parameters() if "lora_" in name]
    assert adapted and all("language_model" in name for name in adapted)
    (whole := trainer()).train()
    whole.save_model()
    assert_base_with_other_values(tmp_path / "out", base)


def test_a_quantized_run_leaves_the_towers_in_floats(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    loaded = []
    monkeypatch.setattr(loading, "prevent_repacking", loaded.append)
    assert job_on(tmp_path, "gemma3").run("--max_steps 1 --peft_type lora --load_in_4bit") == 0
    packed = [name for name, weight in loaded[0].named_parameters() if weight.dtype == torch.uint8]
    assert packed and all("language_model.layers" in name for name in packed)


def test_an_fp8_base_trains_and_is_saved_in_floats(tmp_path):
    job, floats = job_on(tmp_path, "mistral3"), tmp_path / "floats"
    shutil.copytree(job.model, floats)
    tensors = load_file(floats / "model.safetensors")
    for key in [key for key in tensors if key.startswith("language_model") and key.endswith("_proj.weight")]:
        tensors |= {key: (tensors[key] * 64).to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.tensor(1 / 64)}
    save_file(tensors, tmp_path / "mistral3/model.safetensors", {"format": "pt"})
    stored = dict(quant_method="fp8", weight_block_size=None, modules_to_not_convert=["lm_head", *TOWER_WORDS])
    config = json.loads((floats / "config.json").read_text()) | {"quantization_config": stored}
    (tmp_path / "mistral3/config.json").write_text(json.dumps(config))
    assert job.run("--max_steps 1") == 0
    assert_base_with_other_values(result_of(job), floats)


def test_an_untied_head_is_named_as_the_base_would_name_it(tmp_path):
    job = job_on(tmp_path, "gemma3")
    assert job.run("--max_steps 1 --peft_type lora --lora_modules_to_save lm_head") == 0
    after, before = (load_file(folder / "model.safetensors") for folder in (result_of(job), tmp_path / "gemma3"))
    assert after.keys() ^ before.keys() == {"language_model.lm_head.weight"}


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("qwen3_5", "--chunk_num 2"), ("gemma3", "--chunk_num 2"), ("gemma3", "--chunk_tuning false")]
    + [(kind, "--peft_type lora --lora_target_modules q_proj --lora_dropout 0") for kind in ("qwen3_5", "gemma3")],
)
def test_a_run_on_the_text_class_or_with_its_towers_resumes_as_it_began(tmp_path, monkeypatch, kind, flags):
    job = job_on(tmp_path, kind)
    with monkeypatch.context() as first_release:
        first_release.setattr(loading, "_language_class", lambda *_: AutoModelForCausalLM)
        first_release.setattr(model_setup, "aim_adapter", lambda config, *_, **__: config)
        for module in (loading, model_setup):
            first_release.setattr(module, "freeze_towers", lambda *_: None)
        assert job.run(f"--save_steps 2 {flags}") == 0
    (weights,) = job.out.glob("*.safetensors")
    unbroken = load_file(weights)
    shutil.copytree(job.out / "checkpoint-2", tmp_path / "again/checkpoint-2")
    job.out = tmp_path / "again"
    assert job.run(f"--save_steps 2 {flags} --resume_from_checkpoint auto") == 0
    torch.testing.assert_close(load_file(job.out / weights.name), unbroken, rtol=0, atol=0)
    result_of(job)


@pytest.mark.parametrize("flag", ["--packing --max_length 64", "--padding_free --max_length none"])
def test_packing_on_recurrent_layers_is_refused_by_name(tmp_path, capsys, flag):
    assert job_on(tmp_path, "qwen3_5").run(flag) == 2
    assert "qwen3_5: its recurrent layers (Qwen3_5GatedDeltaNet)" in capsys.readouterr().err


@pytest.mark.real_model
@pytest.mark.slow
def test_smolvlm_still_describes_an_image_after_training_on_text(tmp_path):
    image_module = pytest.importorskip("PIL.Image")
    job = Job(tmp_path)
    job.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    assert job.run("--max_steps 2 --chunk_num 2 --learning_rate 2e-5 --save_strategy no") == 0
    processor = AutoProcessor.from_pretrained(job.out, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is this image?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[image_module.new("RGB", (64, 64), "green")], return_tensors="pt")
    tokens = AutoModelForImageTextToText.from_pretrained(job.out).generate(**inputs, max_new_tokens=10)
    assert "green" in processor.decode(tokens[0, inputs.input_ids.shape[1] :]).lower()
