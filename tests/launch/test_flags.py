import os
import shlex
from dataclasses import dataclass, field

import pytest

from chunk_trl import ChunkSFTConfig
from chunk_trl.errors import InputError
from chunk_trl.launch.flags import parse_flags


def parse(flags=""):
    return parse_flags(
        ChunkSFTConfig, ["--model_name_or_path", "some/model", *shlex.split(flags)], prog="chunk-trl sft"
    )


def parse_yaml(tmp_path, text, flags=""):
    path = tmp_path / "run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse(f"--config {path} {flags}")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--learning_rat 1e-4", "--learning_rat is not a flag. Did you mean --learning_rate?"),
        ("--chunk-nums=4", "--chunk-nums is not a flag. Did you mean --chunk_num?"),
        ("--lr 1e-4", "Did you mean --learning_rate?"),
        ("--model_max_length 9", "Did you mean --max_length?"),
        ("run.yaml", "write --config run.yaml"),
        ("--max_steps ten", "--max_steps"),
        ("--dtype half", "bfloat16"),
        ("--learning_rate -1", "--learning_rate must be above 0"),
        ("--learning_rate nan", "--learning_rate must be above 0"),
        ("--per_device_train_batch_size 0", "--per_device_train_batch_size must be above 0"),
        ("--adam_beta2 1", "--adam_beta2 must be at least 0 and below 1"),
        ("--max_steps 0", "--max_steps 0 leaves nothing to train"),
        ("--num_train_epochs 0", "--num_train_epochs 0 leaves nothing to train"),
        ("--chunk_num 0", "chunk_num"),
        ("--chunk_num many", "chunk_num"),
        ("--bf16 --fp16", "--bf16 and --fp16 are both set"),
        ("--load_in_4bit --load_in_8bit", "8 bit and 4 bit"),
        ("--peft_kwargs r=4", "not a JSON object"),
        ("--push_to_hub", "--push_to_hub needs --hub_model_id"),
        ("--config absent.yaml", "--config absent.yaml cannot be read"),
        ("--config", "--config"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(InputError) as error:
        parse(flags)
    assert message in str(error.value)


def test_the_model_is_required():
    with pytest.raises(InputError, match="--model_name_or_path is missing"):
        parse_flags(ChunkSFTConfig, [])


@pytest.mark.parametrize(
    "text, message",
    [
        ("seed: 1\nlerning_rate: 1e-4\n", "line 2: lerning_rate is not a setting. Did you mean learning_rate?"),
        ("max_steps: 2.5\n", "line 1: max_steps must be a whole number, not '2.5'"),
        ("packing: perhaps\n", "packing must be true or false"),
        ("max_steps:\n", "max_steps has no value"),
        ("max_steps: [1, 2]\n", "max_steps cannot be a list"),
        ("dtype: half\n", "dtype cannot be 'half'"),
        ("seed: 1\nseed: 2\n", "line 2: seed is already set on line 1"),
        ("seed: 1\n\tmax_steps: 2\n", "line 2 is not valid YAML"),
        (b"run_name: \xe9\n", "is not valid YAML"),
        ("- seed\n", "must hold one `key: value` a line"),
        ("", "must hold one `key: value` a line"),
        ("learning_rate: -1\n", "learning_rate must be above 0"),
        ("datasets:\n  - paht: x\n", "paht"),
    ],
)
def test_a_wrong_yaml_line_is_named(tmp_path, text, message):
    with pytest.raises(InputError) as error:
        parse_yaml(tmp_path, text)
    assert message in str(error.value)


def test_yaml_values_mean_what_the_same_text_means_as_a_flag(tmp_path):
    text = "\ufefflearning_rate: 1e-4\nsave_strategy: no\nrun_name: 007\npacking: yes\nchunk_num: 4\nmax_length: null\n"
    flags = "--learning_rate 1e-4 --save_strategy no --run_name 007 --packing --chunk_num 4 --max_length none"
    from_yaml = parse_yaml(tmp_path, text)
    assert from_yaml.given == parse(flags).given
    assert (from_yaml.training.learning_rate, from_yaml.training.run_name) == (1e-4, "007")
    assert (from_yaml.training.chunk_num, from_yaml.training.max_length) == (4, None)


def test_flags_override_yaml_and_auto_is_a_value(tmp_path):
    flags = parse_yaml(tmp_path, "chunk_num: 4\nseed: 7\nchunk_tuning: true\n", "--chunk_num auto --no_chunk_tuning")
    assert (flags.training.chunk_num, flags.training.seed, flags.training.chunk_tuning) == ("auto", 7, False)


def test_yaml_takes_lists_mappings_and_env_as_in_trl(tmp_path, monkeypatch):
    monkeypatch.setenv("CHUNK_TRL_TEST", "old")
    text = (
        "env: {CHUNK_TRL_TEST: 5}\nlora_target_modules: [q_proj, v_proj]\nlr_scheduler_kwargs: {min_lr_rate: 0.1}\n"
        "datasets:\n  - path: a.jsonl\n    fraction: 1\n"
    )
    flags = parse_yaml(tmp_path, text)
    assert os.environ["CHUNK_TRL_TEST"] == "5"
    assert flags.model.lora_target_modules == ["q_proj", "v_proj"]
    assert flags.training.lr_scheduler_kwargs == {"min_lr_rate": 0.1}
    assert flags.mixture.datasets[0].path == "a.jsonl"


def test_the_trainer_sees_neither_the_push_nor_the_token():
    flags = parse("--push_to_hub --hub_model_id me/model --hub_token made-up")
    assert (flags.training.push_to_hub, flags.training.hub_token) == (False, None)
    assert (flags.hub.repo_id, flags.hub.token, flags.hub.private) == ("me/model", "made-up", None)
    assert "made-up" not in repr(flags)


def test_only_default_checkpoints_are_rotated():
    assert parse().training.save_total_limit == 2
    assert parse("--save_steps 3").training.save_total_limit is None


def test_help_lists_trls_flags_and_ours(capsys):
    with pytest.raises(SystemExit) as stop:
        parse("--help")
    text = capsys.readouterr().out
    assert stop.value.code == 0
    assert all(flag in text for flag in ("--config", "--packing", "--chunk_num", "--peft_type", "--eval_dataset_name"))


def test_help_shows_a_copied_recipes_own_flag_and_help_all_shows_the_rest(capsys):
    @dataclass
    class Mine:
        noise: float = field(default=0.0, metadata={"help": "How loud."})

    pages = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            parse_flags(ChunkSFTConfig, [flag], extra=Mine)
        pages.append(capsys.readouterr().out)
    assert ["How loud." in page for page in pages] == [True, True]
    assert ["--adam_epsilon" in page for page in pages] == [False, True]
