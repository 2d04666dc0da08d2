"""Guards the private names of other libraries that trainers/ leans on."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from accelerate import Accelerator
from transformers import MarianMTModel, PreTrainedModel, Seq2SeqTrainer, Trainer
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer

from chunk_trl import trainers
from chunk_trl.trainers.stock_hooks import StockHooks
from tests.tiny import tiny_model

EXTENDED = {
    "_move_model_to_device": "model device",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_save_checkpoint": "model trial",
    "_get_output_dir": "trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_save": "output_dir state_dict",
    "_save_optimizer_and_scheduler": "output_dir",
    "_finalize_training": "trial num_train_samples start_time",
}
# What only one kind of trainer has stays with the class that extends it.
ELSEWHERE = {
    "fingerprinting.py": (SFTTrainer, {"_metrics"}),
    "seq2seq.py": (Seq2SeqTrainer, {"_gen_kwargs"}),
    "sft.py": (SFTTrainer, {"_prepare_dataset", "_tokenizer"}),
    "pretrain.py": (SFTTrainer, {"_prepare_dataset", "_tokenizer"}),
    "kto.py": (KTOTrainer, {"_prepare_dataset", "_tokenizer", "_is_vision_dataset"}),
    "dpo/one_model.py": (DPOTrainer, {"_prepare_dataset", "_tokenizer", "_metrics"}),
    "dpo/scored_once.py": (DPOTrainer, {"_prepare_dataset", "_precompute_ref_logps", "_tokenizer", "_prepare_inputs"}),
    "replay/trainer.py": (SFTTrainer, {"_metrics", "_tokenizer", "_total_train_tokens"}),
    "rl/distill.py": (DistillationTrainer, {"_compute_loss", "_prepare_inputs"}),
    "rl/grpo.py": (GRPOTrainer, {"_compute_loss", "_is_vlm", "_metrics", "_prepare_inputs", "_tokenizer"}),
    "rl/own_answers.py": (
        GRPOTrainer,
        {"_get_dataloader", "_get_train_sampler", "_tokenizer", "_track_num_input_tokens"},
    ),
}


def parameters(method):
    return " ".join(list(inspect.signature(method).parameters)[1:])


def private_names_of(kind):
    source = Path(inspect.getfile(kind)).read_text(encoding="utf-8")
    return set(re.findall(r"(?:self\.|    def )(_[a-z]\w*)", source))


def test_the_private_trainer_methods_that_we_extend_are_as_we_expect():
    assert {name for name in vars(StockHooks) if name in vars(Trainer) and name[1] != "_"} == EXTENDED.keys()
    assert {name: parameters(getattr(Trainer, name)) for name in EXTENDED} == EXTENDED
    assert parameters(Trainer._hp_search_setup) == "trial"


def test_the_private_trl_methods_that_we_extend_are_as_we_expect():
    assert (
        parameters(SFTTrainer._prepare_dataset) == "dataset processing_class args packing formatting_func dataset_name"
    )
    for kind in (DPOTrainer, KTOTrainer):
        assert parameters(kind._prepare_dataset) == "dataset processing_class args dataset_name"
        assert parameters(kind._prepare_inputs) == "inputs"
        assert parameters(kind._precompute_ref_logps) == "dataset name batch_size"


@pytest.mark.parametrize("file", ELSEWHERE)
def test_the_private_attributes_that_we_read_exist(file):
    kind, names = ELSEWHERE[file]
    assert names <= private_names_of(kind) | private_names_of(Trainer)


def test_the_private_names_of_models_that_we_read_exist():
    model = tiny_model()
    assert model.config._attn_implementation == "sdpa" and model._no_split_modules
    assert MarianMTModel._keys_to_ignore_on_save and callable(PreTrainedModel._from_config)


def test_no_other_file_uses_a_private_name_of_a_trainer_or_of_accelerate():
    theirs = set().union(*map(private_names_of, (Trainer, Seq2SeqTrainer, SFTTrainer, DPOTrainer, Accelerator)))
    root, found = Path(trainers.__file__).parent, {}
    for file in root.rglob("*.py"):
        used = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                used.add(node.value)
            elif isinstance(node, ast.ClassDef):
                used |= {part.name for part in node.body if isinstance(part, ast.FunctionDef)}
        found[file.relative_to(root).as_posix()] = used & theirs
    found["dpo/reference.py"].discard("_save")  # a method of its own class
    expected = {"stock_hooks.py": {*EXTENDED, "_hp_search_setup"}} | {
        file: names for file, (_, names) in ELSEWHERE.items()
    }
    assert {file: names for file, names in found.items() if names} == expected
