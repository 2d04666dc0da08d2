from importlib.util import find_spec
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from chunk_trl import ChunkSFTConfig
from chunk_trl.errors import InputError
from chunk_trl.trainers.distributed import deepspeed_config
from tests.chunk_runs import make_trainer
from tests.parallel.processes import PRESETS
from tests.tiny import tiny_model


def test_without_deepspeed_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(deepspeed_config, "find_spec", lambda name: None if name == "deepspeed" else find_spec(name))
    with pytest.raises(InputError, match=r"chunk-trl\[deepspeed\]"):
        ChunkSFTConfig(str(tmp_path), deepspeed=str(PRESETS / "zero2.json"))


def test_one_process_on_several_gpus_is_told_how_to_launch(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, chunk_num=2, max_steps=2)
    trainer.args._n_gpu = 4
    with pytest.raises(InputError, match="torchrun --nproc_per_node 4"):
        trainer.train()


def test_a_model_split_over_devices_is_refused(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, chunk_num=2, max_steps=2)
    trainer.model.lm_head.to("meta")
    with pytest.raises(InputError, match="split by device_map over cpu, meta"):
        trainer.train()


@pytest.mark.parametrize("preset", sorted((PRESETS.parent / "accelerate").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_preset(preset: Path):
    kinds = {"ddp": "MULTI_GPU", "two_nodes": "MULTI_GPU", "fsdp2": "FSDP"}
    assert load_config_from_file(str(preset)).distributed_type == kinds.get(preset.stem, "DEEPSPEED")
