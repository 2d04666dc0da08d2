"""scripts/run_chunkft.sh: what it hands to torchrun, and each of its seven modes for real."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from chunk_trl import ChunkSFTConfig, ChunkTrainingArguments
from chunk_trl.launch.flags import parse_flags
from chunk_trl.tasks.classification import ClassificationArguments
from tests.tasks import small
from tests.tasks.small import predictions, save_small, write
from tests.tiny import save_tiny

SCRIPT = Path(__file__).parents[1] / "scripts" / "run_chunkft.sh"


def launch(folder, *words, **variables):
    path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
    return subprocess.run([SCRIPT, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=900)


@pytest.fixture
def handed(tmp_path):
    """Launch with a torchrun that only lists its arguments. Returns its own, the recipe's name, and the recipe's."""
    Path(write(tmp_path / "bin" / "torchrun", "#!/bin/sh\nprintf '%s\\n' \"$@\"\n")).chmod(0o755)

    def run(*words, **variables):
        done = launch(tmp_path, *words, **{"MODEL_NAME_OR_PATH": "my models/a"} | variables)
        assert done.returncode == 0 and "made-up" not in done.stderr, done.stderr
        lines = done.stdout.splitlines()
        at = next(number for number, line in enumerate(lines) if line.endswith(".py"))
        return lines[:at], Path(lines[at]).name, lines[at + 1 :]

    return run


def test_unset_variables_leave_our_defaults(handed):
    _, recipe, argv = handed()
    given = parse_flags(ChunkTrainingArguments, argv, extra=ClassificationArguments).given
    assert recipe == "glue.py"
    assert given == {
        **dict(model_name_or_path="my models/a", output_dir="outputs/glue_chunkft/model", task_name="sst2"),
        **dict(max_length=512, num_train_epochs=3, seed=42, chunk_tuning=True, chunk_strategy="row"),
        **dict(per_device_train_batch_size=8, per_device_eval_batch_size=8),
    }
    assert "--task_name" not in handed(DATASET_NAME="mine.csv")[2] + handed("--", "--train_file=mine.csv")[2]


def test_no_default_of_the_launcher_cuts_answers_or_shrinks_curlora(handed):
    assert not {"--max_length", "--lora_r"} & set(handed(TASK_MODE="instruct", PEFT_TYPE="curlora")[2])
    assert "--max_target_length" not in handed(TASK_MODE="generation", DATASET_NAME="a.csv")[2]


def test_every_variable_reaches_its_flag_and_extra_flags_win(handed):
    variables = """TASK_MODE=instruct NUM_GPUS=2 PORT=29555 PEFT_TYPE=lora LORA_RANK=4 TASK_TYPE=CAUSAL_LM
        MODEL_TYPE=opt
        GRADIENT_CHECKPOINTING=0 FP16=0 OPTIM=adamw_hf LEARNING_RATE=3e-5 WEIGHT_DECAY=0.1 MAX_STEPS=9 WARMUP_RATIO=0.1
        LR_SCHEDULER_TYPE=cosine MAX_SEQ_LENGTH=99 LOGGING_STEPS=2 EVALUATION_STRATEGY=epoch SAVE_STRATEGY=steps
        SAVE_STEPS=3 SAVE_TOTAL_LIMIT=1 CHUNK_NUM=9 CHUNK_STRATEGY=column ENABLE_CHUNK_PREFETCH=false SEED=1"""
    settings = dict(pair.split("=") for pair in variables.split())
    own, recipe, argv = handed("4", "2", "--", "--seed", "7", "--hub_token", "made-up", DATASET_DIR="a b", **settings)
    flags = parse_flags(ChunkSFTConfig, argv)
    assert (own, recipe) == (["--nproc_per_node", "2", "--master_port", "29555"], "sft.py")
    assert (flags.data.dataset_name, flags.model.peft_type, flags.model.lora_r) == ("a b/*.json", "lora", 4)
    wanted = dict(activation_checkpointing=False, fp16=False, optim="adamw_torch_fused", learning_rate=3e-5, seed=7)
    wanted |= dict(weight_decay=0.1, max_steps=9, warmup_steps=0.1, lr_scheduler_type="cosine", max_length=99)
    wanted |= dict(logging_steps=2, eval_strategy="epoch", save_strategy="steps", save_steps=3, save_total_limit=1)
    wanted |= dict(chunk_num=4, chunk_update_interval=2, chunk_strategy="column", enable_chunk_prefetch=False)
    assert {name: getattr(flags.training, name) for name in wanted} == wanted


def test_switches_turn_stages_chunks_and_deepspeed_on_and_off(handed):
    argv = handed("4", ENABLE_CHUNKFT="0", DO_TRAIN="0", DO_PREDICT="1", USE_DEEPSPEED="1", PEFT_TYPE="ia3")[2]
    flags = dict(zip(argv[::2], argv[1::2], strict=True))
    assert [flags[f"--{name}"] for name in ("chunk_tuning", "do_train", "do_predict")] == ["false", "false", "true"]
    assert not {"--chunk_num", "--lora_r"} & flags.keys() and Path(flags["--deepspeed"]).is_file()


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ([], {"TASK_MODE": "glu"}, "TASK_MODE is 'glu'"),
        ([], {"MODEL_NAME_OR_PATH": ""}, "MODEL_NAME_OR_PATH is not set"),
        ([], {"TASK_MODE": "qa"}, "needs DATASET_NAME"),
        ([], {"FP16": "2"}, "FP16 is '2'"),
        ([], {"NUM_GPUS": "0"}, "NUM_GPUS is '0'"),
        (["--seed", "1"], {}, "flags go after --"),
        (["4", "1", "2"], {}, "flags go after --"),
    ],
)
def test_a_wrong_variable_is_named(tmp_path, handed, words, variables, message):
    done = launch(tmp_path, *words, **{"MODEL_NAME_OR_PATH": "a"} | variables)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


ALPACA = json.dumps(
    [{"instruction": row["source"], "input": "", "output": row["target"]} for row in small.descriptions()]
)
MODES = {
    "glue": ("distilbert", "jsonl", small.reviews(), "accuracy", {"FP16": "1"}),
    "qa": ("distilbert", "jsonl", small.questions(), "exact_match", {"GRADIENT_CHECKPOINTING": "1"}),
    "ner": ("bert", "jsonl", small.sentences(), "f1", {"PEFT_TYPE": "lora"}),
    "generation": ("t5", "jsonl", small.descriptions(), "bleu", {"NUM_GPUS": "2", "MAX_TARGET_LENGTH": "4"}),
    "tasks": ("gpt_neo", "jsonl", small.sst2(), "accuracy", {"EVALUATION_STRATEGY": "epoch", "OPTIM": "adamw_hf"}),
    "instruct": (None, "json", ALPACA, None, {"DO_EVAL": "0"}),
    "pretrain": (None, "txt", "\n".join(row["text"] for row in small.reviews()), None, {"BLOCK_SIZE": "16"}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_each_mode_trains_through_torchrun_in_folders_with_spaces(tmp_path, mode):
    family, ending, content, metric, variables = MODES[mode]
    save_small(tmp_path / "my model", family) if family else save_tiny(tmp_path / "my model")
    write(tmp_path / "my data" / f"train.{ending}", content)
    if metric:
        write(tmp_path / "my data" / "dev.jsonl", small.in_capitals(content[:5]))
    variables = variables | dict(TASK_MODE=mode, MODEL_NAME_OR_PATH="my model", OUTPUT_DIR="my run", MAX_STEPS="4")
    variables |= {"DATASET_NAME" if metric else "DATASET_DIR": "my data", "DO_PREDICT": "1"}
    done = launch(tmp_path, "2", "1", "--", "--per_device_eval_batch_size", "2", **variables)
    assert done.returncode == 0, done.stderr[-3000:]

    out = tmp_path / "my run" / "model"
    report = json.loads((out / "report.json").read_text())
    assert (report["steps"], report["coverage"], report["chunks"]["chunk_num"]) == (4, 1, 2)
    assert report["world_size"] == int(variables.get("NUM_GPUS", 1)) and list(out.glob("*.safetensors"))
    if metric:
        assert 0 <= report["metrics"][metric] <= 1 and len(predictions(out)) == 5
