import json
import math
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from chunk_trl import ChunkDPOConfig, ChunkPretrainConfig, cli
from chunk_trl.launch.flags import parse_flags
from tests.tiny import tiny_tokenizer

TEXT = " ".join(f"{n} comes before {n + 1}." for n in range(60))


@pytest.fixture
def pretrain(job):
    (job.folder / "book.txt").write_text(TEXT)

    def run(flags="", command=("pretrain",)):
        paths = ["--model_name_or_path", job.model, "--dataset_name", str(job.folder / "book.txt")]
        sizes = "--use_cpu --max_length 32 --max_steps 6 --chunk_num 2 --per_device_train_batch_size 2"
        return cli.main([*command, *paths, "--output_dir", str(job.out), *shlex.split(f"{sizes} {flags}")])

    return run


def test_the_report_has_the_perplexity_before_and_after(job, pretrain, capsys):
    (job.folder / "held.txt").write_text("7 comes before 8.")
    assert pretrain(f"--eval_dataset_name {job.folder / 'held.txt'} --learning_rate 1e-2") == 0
    ids, metrics = torch.tensor([tiny_tokenizer().encode("7 comes before 8.</s>")]), job.report["metrics"]
    losses = [AutoModelForCausalLM.from_pretrained(path)(ids, labels=ids).loss.item() for path in (job.model, job.out)]
    assert [metrics["perplexity_before"], metrics["perplexity"]] == pytest.approx([*map(math.exp, losses)], rel=1e-4)
    assert losses[1] < losses[0] and f"{metrics['perplexity']:.2f} after" in capsys.readouterr().out
    assert not (job.out / "chat_template.jinja").exists()


def test_from_scratch_needs_only_a_config_file_and_a_tokenizer(job, pretrain, capsys):
    sizes = dict(model_type="llama", hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    (job.folder / "small.json").write_text(json.dumps(sizes))
    flags = f"--from_scratch --model_name_or_path {job.folder / 'small.json'}"
    assert pretrain(flags) == 2 and "--tokenizer_name_or_path" in capsys.readouterr().err
    flags += f" --tokenizer_name_or_path {job.model}"
    assert pretrain(f"{flags} --model_init_kwargs '{{\"layers\": 2}}'") == 2 and "'layers'" in capsys.readouterr().err
    assert pretrain(flags) == 0
    config = AutoModelForCausalLM.from_pretrained(job.out).config
    assert (config.num_hidden_layers, config.vocab_size, config.eos_token_id) == (1, 259, 2)
    assert job.report["metrics"]["perplexity"] < 0.9 * job.report["metrics"]["perplexity_before"]


def test_a_streamed_run_resumes_to_the_same_weights(job, pretrain):
    flags = "--dataset_streaming --save_steps 4"
    assert pretrain(flags) == 0
    other = job.folder / "resumed"
    assert pretrain(f"{flags} --output_dir {other} --resume_from_checkpoint {job.out / 'checkpoint-4'}") == 0
    whole, resumed = (load_file(Path(folder, "model.safetensors")) for folder in (job.out, other))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_inspect_shows_the_blocks_and_the_rule_for_documents(pretrain, capsys):
    command = ("inspect", "--task", "pretrain")
    assert pretrain("--json --show 2", command) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rows_kept"], report["tokens"], report["eval_rows"]) == (1, len(TEXT) + 1, 2)
    assert [tiny_tokenizer().decode(row["input_ids"]) for row in report["examples"]] == [TEXT[:32], TEXT[32:64]]
    assert pretrain("--document_unit line", command) == 0
    assert "1 document, each a line" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["dpo_135m", "dpo_8b", "pretrain_135m", "pretrain_8b"])
def test_the_shipped_configs_parse(name):
    kind = ChunkDPOConfig if name.startswith("dpo") else ChunkPretrainConfig
    flags = parse_flags(kind, ["--config", str(Path(__file__).parents[2] / "recipes" / "configs" / f"{name}.yaml")])
    assert flags.training.output_dir == f"outputs/{name.replace('_', '-')}"
