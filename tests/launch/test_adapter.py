import shlex

import pytest
from safetensors.torch import load_file
from trl import ModelConfig, get_peft_config

from chunk_trl import ChunkSFTConfig, CURLoRAConfig
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.flags import parse_flags


def config(flags):
    return adapter_config(parse_flags(ChunkSFTConfig, ["--model_name_or_path", "some/model", *shlex.split(flags)]))


def test_no_adapter_is_the_default():
    assert config("") is None
    assert config("--use_peft false --lora_r 8") is None


def test_curlora_takes_its_own_defaults_not_loras():
    assert config("--peft_type curlora") == CURLoRAConfig(task_type="CAUSAL_LM")


@pytest.mark.parametrize("flags", ["--use_peft", "--peft_type LoRA"])
def test_lora_takes_trls_defaults(flags):
    assert config(flags) == get_peft_config(ModelConfig(use_peft=True))


def test_flags_reach_curlora_even_when_they_equal_loras_defaults():
    flags = "--lora_r 16 --lora_alpha 0.5 --lora_dropout 0.05 --lora_target_modules q_proj --seed 3"
    settings = dict(r=16, alpha=0.5, dropout=0.05, target_modules=["q_proj"], seed=3, orthonormal=False)
    made = config(f"""--peft_type curlora {flags} --peft_kwargs '{{"orthonormal": false}}'""")
    assert made == CURLoRAConfig(task_type="CAUSAL_LM", **settings)


def test_a_zero_dropout_is_not_taken_for_unset():
    assert config("--peft_type lora --lora_dropout 0").lora_dropout == 0


def test_other_peft_methods_get_the_flags_under_their_own_names():
    made = config("--peft_type loha --lora_r 4 --lora_alpha 2 --lora_dropout 0.1")
    assert (made.peft_type, made.r, made.alpha, made.module_dropout) == ("LOHA", 4, 2, 0.1)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--peft_type curlroa", "Did you mean curlora?"),
        ("--peft_type curlora --use_dora", "--use_dora means nothing to curlora"),
        ("--lora_r 8", "--lora_r sets up an adapter, but none is asked for"),
        ("--peft_type lora --use_peft false", "Keep one"),
        ("""--peft_type curlora --peft_kwargs '{"ortonormal": false}'""", "Did you mean orthonormal?"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(flags, message):
    with pytest.raises(InputError) as error:
        config(flags)
    assert message in str(error.value)


def test_lora_adapts_every_linear_layer_and_a_resume_keeps_the_layers_that_it_began_with(job):
    def adapted(folder):
        return {name.split(".")[-3] for name in load_file(folder / "adapter_model.safetensors")}

    assert job.run("--peft_type lora") == 0 and len(adapted(job.out)) == 7
    whole, resumed = job.folder / "whole", job.folder / "resumed"
    assert job.run(f"--peft_type lora --lora_target_modules q_proj v_proj --save_steps 2 --output_dir {whole}") == 0
    resume = f"--peft_type lora --resume_from_checkpoint {whole / 'checkpoint-2'} --output_dir {resumed}"
    assert job.run(f"{resume} --lora_target_modules k_proj") == 2
    assert job.run(resume) == 0 and adapted(resumed) == {"q_proj", "v_proj"}
    assert (whole / "adapter_model.safetensors").read_bytes() == (resumed / "adapter_model.safetensors").read_bytes()
