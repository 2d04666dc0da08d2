import json
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, cli
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.flags import parse_flags
from tests.launch.runs import chat, write_rows
from tests.tiny import save_tiny

ROOT = Path(__file__).resolve().parents[2]


def plain_loss(folder, tokenizer, rows_file):
    """The loss on the answers and their stop tokens, by transformers alone."""
    model, total, count = AutoModelForCausalLM.from_pretrained(folder), 0.0, 0
    for line in Path(rows_file).read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(messages[1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


def test_a_run_says_what_it_chose_and_reports_what_it_did(job, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert job.run("--chunk_num 2 --per_device_eval_batch_size 4") == 0
    report, printed = job.report, capsys.readouterr()
    assert all(text in printed.out for text in ("device     cpu", "fp32 weights", "2 chunks", "4, of 2 rows each"))
    assert "4/4" in printed.err and f"verdict    {report['verdict']}" in printed.out
    fixed = dict(format_version=1, device="cpu", world_size=1, engine="single", steps=4, coverage=1, method="chunks")
    assert {key: report[key] for key in fixed} == fixed
    assert report["tokens_per_second"] > 0 and report["peak_memory_bytes"] > 2**27
    assert str(job.folder) not in json.dumps(report)

    tokenizer = AutoTokenizer.from_pretrained(job.out)
    assert report["eval_loss_before"] == pytest.approx(plain_loss(job.model, tokenizer, job.held_out), rel=1e-5)
    assert report["eval_loss_after"] == pytest.approx(plain_loss(job.out, tokenizer, job.held_out), rel=1e-5)
    _, loading = AutoModelForCausalLM.from_pretrained(job.out, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    files = job.files()
    assert files["training_loss.png"].startswith(b"\x89PNG")
    assert {"trainer_state.json", "generation_config.json", "chat_template.jinja", "fingerprint.json"} <= files.keys()


def test_model_data_and_output_folder_are_enough(job):
    flags = ["--model_name_or_path", job.model, "--dataset_name", job.held_out, "--output_dir", str(job.out)]
    assert cli.main(["sft", *flags]) == 0
    assert (job.report["coverage"], job.report["eval_loss_before"], job.report["eval_loss_after"]) == (1, None, None)


def test_tokens_are_counted_without_padding(job):
    assert job.run("--max_steps 8 --chunk_tuning false") == 0
    tokenizer = AutoTokenizer.from_pretrained(job.out)
    rows = [json.loads(line)["messages"] for line in Path(job.train).read_text().splitlines()]
    tokens = sum(len(tokenizer.apply_chat_template(row)["input_ids"]) for row in rows)
    assert job.report["tokens_per_second"] * job.report["train_seconds"] == pytest.approx(tokens)
    assert (job.report["method"], job.report["chunks"], job.report["coverage"]) == ("dense", None, 1)


def test_the_reported_loss_is_the_best_models_when_that_is_what_is_saved(job):
    flags = "--max_steps 8 --learning_rate 0.5 --eval_steps 2 --save_steps 2 --per_device_eval_batch_size 4"
    assert job.run(f"{flags} --load_best_model_at_end --chunk_num 1") == 0
    saved = plain_loss(job.out, AutoTokenizer.from_pretrained(job.out), job.held_out)
    assert job.report["eval_loss_after"] == pytest.approx(saved, rel=1e-4)


def test_ten_chats_are_learned_by_heart_and_each_answer_stops(job):
    names = ["Oslo", "Lima", "Rome", "Bern", "Doha", "Suva", "Riga", "Baku", "Apia", "Kyiv"]
    answers = {f"City {index}?": name + "!" * (index % 3) for index, name in enumerate(names)}
    rows = write_rows(job.folder / "ten.jsonl", [chat(*pair) for pair in answers.items()])
    save_tiny(job.model, hidden_size=48, intermediate_size=96, num_hidden_layers=2)
    flags = ["--model_name_or_path", job.model, "--dataset_name", rows, "--output_dir", str(job.out)]
    sizes = "--chunk_num 2 --chunk_assist_rank 0 --max_steps 200 --per_device_train_batch_size 10 --learning_rate 6e-3"
    assert cli.main(["sft", *flags, *sizes.split(), "--activation_checkpointing", "false"]) == 0

    model, tokenizer = AutoModelForCausalLM.from_pretrained(job.out), AutoTokenizer.from_pretrained(job.out)
    for question, answer in answers.items():
        turn = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == answer + tokenizer.eos_token


def test_a_nan_run_fails_and_saves_no_model(job, capsys):
    path = Path(job.model) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, path)
    assert job.run("--save_steps 1 --logging_steps 100 --logging_nan_inf_filter true") == 1
    assert "the loss has been NaN since step 1" in capsys.readouterr().err
    assert set(job.files()) == {".run.json"}


def test_a_slow_loader_is_warned_of(job, monkeypatch, capsys):
    collate = DataCollatorForLanguageModeling.torch_call
    clock, delays = time.perf_counter, []

    def slow_collate(self, rows):
        delays.append(1000)
        return collate(self, rows)

    monkeypatch.setattr(DataCollatorForLanguageModeling, "torch_call", slow_collate)
    monkeypatch.setattr("chunk_trl.reporting.meter.perf_counter", lambda: clock() + sum(delays))
    assert job.run() == 0
    assert job.report["data_wait_share"] > 0.9
    assert "went to waiting for data" in job.report["warnings"][-1]
    assert f"Warning: {job.report['warnings'][-1]}" in capsys.readouterr().err


def test_running_out_of_memory_names_what_to_lower(job, monkeypatch, capsys):
    monkeypatch.setattr(ChunkSFTTrainer, "training_step", lambda *args, **kwargs: torch.empty(2**60))
    assert job.run() == 1
    assert "--per_device_train_batch_size" in capsys.readouterr().err


def test_a_fault_of_the_code_keeps_its_traceback(job, monkeypatch):
    monkeypatch.setattr(ChunkSFTTrainer, "training_step", lambda *args, **kwargs: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        job.run()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dataset_name ./absent.jsonl", "absent.jsonl"),
        ("--dataset_name ''", "--dataset_name is missing"),
        ("--report_to wand", "--report_to wand"),
        ("--max_length 2", "max_length"),
        ("--per_device_train_batch_size 64 --dataloader_drop_last", "nothing to train"),
    ],
)
def test_bad_input_is_one_paragraph_and_no_model(job, capsys, flags, message):
    assert job.run(flags) == 2
    error = capsys.readouterr().err.partition("Error: ")[2]
    assert message in error and "\n\n" not in error
    assert not (job.out / "model.safetensors").exists()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(launcher, job):
    command = [sys.executable, "-m", *launcher.split(), "recipes/sft.py", *job.argv("--chunk_num 2")]
    env = {name: value for name, value in os.environ.items() if name not in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert job.report["eval_loss_after"] < job.report["eval_loss_before"]
    return done.stdout


@pytest.mark.slow
def test_accelerate_launch_runs_the_script(job):
    assert "device     cpu" in launch("accelerate.commands.launch --num_processes 1", job)
    assert job.report["engine"] == "single"


@pytest.mark.slow
def test_torchrun_runs_two_processes_and_one_of_them_speaks(job):
    printed = launch(
        f"torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}", job
    )
    assert (job.report["engine"], job.report["world_size"]) == ("ddp", 2)
    assert printed.count("4, of 4 rows each") == printed.count("verdict    ") == 1


def test_the_script_exits_2_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sft.py", "--chunk_nun", "4"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "recipes/sft.py"), run_name="__main__")
    assert stop.value.code == 2
    assert capsys.readouterr().err == "Error: --chunk_nun is not a flag. Did you mean --chunk_num?\n"


@pytest.mark.parametrize("name", ["demo.yaml", *(path.name for path in ROOT.glob("recipes/configs/sft_*.yaml"))])
def test_every_shipped_config_parses(name):
    flags = parse_flags(ChunkSFTConfig, ["--config", str(ROOT / "recipes/configs" / name)])
    assert (adapter_config(flags) is not None) == ("curlora" in name)


def test_an_unfinished_cycle_is_warned_of_and_reported(job, capsys):
    assert job.run("--chunk_num 4 --chunk_update_interval 2 --chunk_assist_rank 16") == 0
    assert job.report["coverage"] == pytest.approx(0.5, abs=0.01)
    assert "50.0% of the weights will be left untrained" in job.report["warnings"][-1]
    assert f"Warning: {job.report['warnings'][-1]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    ["--dataset_streaming", "--packing --max_length 128", "--dtype bfloat16", "--assistant_only_loss --disable_tqdm"],
)
def test_trls_flags_keep_working(job, flags):
    assert job.run(f"--chunk_num 2 --chunk_assist_rank 0 {flags}") == 0
    assert job.report["eval_loss_after"] < job.report["eval_loss_before"]
    assert job.report["dtype"] == ("bfloat16" if "bfloat16" in flags else "float32")


@pytest.mark.usefixtures("hub")
def test_a_model_that_is_not_on_the_hub_is_named(job, capsys):
    assert job.run("--model_name_or_path tester/absent") == 2
    assert "tester/absent cannot be loaded: it is neither a folder nor a model on the Hub" in capsys.readouterr().err


def test_a_diverged_run_is_saved_but_not_pushed(job, hub, capsys):
    assert job.run("--learning_rate 5 --max_steps 6 --push_to_hub --hub_model_id tester/model") == 1
    assert "the run diverged, so nothing was pushed" in capsys.readouterr().err
    assert job.report["verdict"] == "diverged" and not hub.repos
