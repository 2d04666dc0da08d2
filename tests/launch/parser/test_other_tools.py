import re
from dataclasses import fields
from pathlib import Path

import pytest

from chunk_trl import ChunkDPOConfig, ChunkKTOConfig, ChunkSFTConfig
from chunk_trl.data import DataArguments
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.flags import ModelArguments
from chunk_trl.launch.parser import other_tools
from tests.launch.test_flags import parse, parse_yaml

LLAMA_FACTORY = """\
stage: sft
finetuning_type: lora
lora_rank: 4
lora_target: all
quantization_bit: 4
template: qwen
cutoff_len: 777
max_samples: 50
overwrite_cache: true
plot_loss: true
val_size: 0.25
num_train_epochs: 2.0
train_on_prompt: true
"""
AXOLOTL = """\
base_model: some/model
model_type: AutoModelForCausalLM
adapter: qlora
lora_r: 4
lora_target_linear: true
lora_model_dir:
sequence_len: 777
val_set_size: 0.25
num_epochs: 2
sample_packing: false
bf16: auto
wandb_project:
train_on_inputs: true
"""


@pytest.mark.parametrize("text", [LLAMA_FACTORY, AXOLOTL], ids=["llama_factory", "axolotl"])
def test_following_one_message_gives_the_same_run(tmp_path, text):
    with pytest.raises(InputError) as error:
        parse_yaml(tmp_path, text)
    lines = text.splitlines()
    for number, advice in re.findall(r"line (\d+): .*?\. (.*)", str(error.value)):
        assert advice.startswith(("Write", "Remove"))
        lines[int(number) - 1] = "\n".join(re.findall(r"`(\w+: .*?)`", advice))
    flags = parse_yaml(tmp_path, "\n".join(lines))
    args, adapter = flags.training, adapter_config(flags)
    assert (args.max_length, args.num_train_epochs, args.completion_only_loss, args.packing) == (777, 2, False, False)
    assert (adapter.peft_type, adapter.r, adapter.target_modules) == ("LORA", 4, "all-linear")
    assert flags.model.load_in_4bit and flags.mixture.test_split_size == 0.25


def test_every_mistake_is_told_at_once(tmp_path):
    text = "sead: 1\nmax_steps: ten\ndatasets:\n  - {path: a.json, type: alpaca, splt: train}\npref_beta: 0.1\n"
    with pytest.raises(InputError) as error:
        parse_yaml(tmp_path, text, "--cutoff_len 9")
    wanted = ["6 settings", "`--max_length 9`", "seed?", "whole number", "detected", "split?", "does not take"]
    assert all(part in line for part, line in zip(wanted, str(error.value).splitlines(), strict=True))


def test_a_flag_of_another_tool_gets_its_equivalent():
    with pytest.raises(InputError, match="`--peft_type lora`"):
        parse("--finetuning_type=lora")


def test_the_advice_and_its_page_name_only_our_settings_for_only_theirs():
    classes = ChunkSFTConfig, ChunkDPOConfig, ChunkKTOConfig, ModelArguments, DataArguments
    ours = {f.name for cls in classes for f in fields(cls)}
    ours |= {"datasets", "test_split_size", "env", "chat_template_kwargs"}
    theirs = {*other_tools.RENAMED, *other_tools.ADVICE}
    advised = re.findall(r"`(\w+)[:`]", str([other_tools.ADVICE, other_tools.DATASET_ADVICE]))
    assert {*other_tools.RENAMED.values(), *advised} <= ours and not theirs & ours
    page = (Path(__file__).parents[3] / "docs/migrating.md").read_text(encoding="utf-8")
    for row in re.findall(r"^\|(.*)\|(.*)\|(.*)\|$", page, re.MULTILINE):
        one, other, here = (set(re.findall(r"`(\w+)[:`]", cell)) for cell in row)
        assert here <= ours and one | other <= theirs | ours | {"lora_rank"}
