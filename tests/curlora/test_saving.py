import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from chunk_trl.curlora.config import HEADING, add_loading_note
from chunk_trl.errors import InputError
from tests.curlora.adapted import IDS, adapted, differ, export, logits, named
from tests.tiny import save_tiny, tiny_model

FRESH_PROCESS = """
import sys, torch
from peft import AutoPeftModelForCausalLM as Auto

torch.manual_seed(12345)
folder = sys.argv[1]
ids = torch.load(f"{folder}/ids.pt")
found = {"lora": Auto.from_pretrained(f"{folder}/lora")(input_ids=ids).logits}
try:
    Auto.from_pretrained(f"{folder}/adapter")
except KeyError as error:
    found["error"] = f"KeyError: {error}"
assert "chunk_trl" not in sys.modules
import chunk_trl
found["curlora"] = Auto.from_pretrained(f"{folder}/adapter")(input_ids=ids).logits
torch.save(found, f"{folder}/found.pt")
"""


@pytest.fixture
def saved(tmp_path):
    model = adapted(base=AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base")), alpha=2.0)
    model.save_pretrained(tmp_path / "adapter")
    assert differ(logits(model), logits(tiny_model()))
    return model, tmp_path / "adapter"


@pytest.mark.slow
def test_a_fresh_process_loads_the_export_with_peft_alone_and_the_adapter_after_one_import(saved, tmp_path):
    model, folder = saved
    export(folder, tmp_path / "lora")
    torch.save(IDS, tmp_path / "ids.pt")
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path], check=True)
    found = torch.load(tmp_path / "found.pt")
    assert torch.equal(found["curlora"], logits(model))
    torch.testing.assert_close(found["lora"], logits(model))
    assert found["error"] in (folder / "README.md").read_text()


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_c_u_and_r_come_from_the_file_whatever_the_base(saved, dtype, low_cpu_mem_usage):
    model, folder = saved
    other = tiny_model(seed=7).to(dtype)
    loaded = PeftModel.from_pretrained(other, folder, is_trainable=True, low_cpu_mem_usage=low_cpu_mem_usage)
    torch.testing.assert_close(named(loaded, "curlora_"), named(model, "curlora_"), rtol=0, atol=0)
    assert {name for name, p in loaded.named_parameters() if p.requires_grad} == set(named(loaded, "curlora_U"))


@pytest.mark.parametrize("auto", [AutoPeftModelForCausalLM, AutoModelForCausalLM])
def test_the_auto_classes_load_an_adapter_folder(saved, auto):
    model, folder = saved
    assert torch.equal(logits(auto.from_pretrained(str(folder))), logits(model))


def test_a_second_adapter_loads_and_saves_under_its_own_name(saved, tmp_path):
    first, folder = saved
    model = adapted(r=2, seed=9, target_modules=["q_proj"])
    own = logits(model)
    model.load_adapter(folder, "other")
    model.save_pretrained(tmp_path / "both")
    assert torch.equal(logits(PeftModel.from_pretrained(tiny_model(), tmp_path / "both")), own)
    assert torch.equal(logits(PeftModel.from_pretrained(tiny_model(), tmp_path / "both" / "other")), logits(first))


@pytest.mark.parametrize(
    "settings", [dict(modules_to_save=["lm_head"]), dict(trainable_token_indices={"embed_tokens": [3, 4]})]
)
def test_extra_trained_weights_survive_a_reload_and_the_export(settings, tmp_path):
    model = adapted(**settings)
    before = logits(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "curlora_" not in name:
            parameter.data.mul_(-2)
    assert differ(logits(model), before)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "lora")
    for folder in ("adapter", "lora"):
        torch.testing.assert_close(logits(PeftModel.from_pretrained(tiny_model(), tmp_path / folder)), logits(model))


def test_a_file_without_c_is_refused_instead_of_drawn_again(saved):
    _, folder = saved
    path = folder / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if "curlora_C" not in key}, path)
    with pytest.raises(InputError, match="lack curlora_C"):
        PeftModel.from_pretrained(tiny_model(), folder)


def test_the_readme_gets_its_note_once_and_keeps_pefts_metadata(saved):
    model, folder = saved
    model.save_pretrained(folder)
    text = (folder / "README.md").read_text()
    assert text.count(HEADING) == 1
    assert text.startswith("---\n")
    assert "library_name: peft" in text


def test_the_note_never_lands_inside_a_users_code_block(tmp_path):
    own = "# Mine\n\n```bash\n## a comment\n```\n"
    (tmp_path / "README.md").write_text(own)
    add_loading_note(tmp_path)
    assert (tmp_path / "README.md").read_text().startswith(f"{own}\n{HEADING}")
