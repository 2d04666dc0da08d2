import pytest

from chunk_trl import CURLoRAConfig
from chunk_trl.errors import InputError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("r", 0),
        ("r", 2.5),
        ("r", True),
        ("alpha", 0),
        ("alpha", float("nan")),
        ("alpha", "1"),
        ("dropout", 1.0),
        ("seed", None),
        ("orthonormal", "false"),
        ("target_modules", []),
        ("target_modules", "*_proj"),
        ("exclude_modules", "("),
        ("modules_to_save", "lm_head"),
        ("format_version", 2),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=rf"\b{name}\b"):
        CURLoRAConfig(**{name: value})


def test_the_default_rate_ignores_the_rank_and_offsets_alpha():
    assert {CURLoRAConfig(r=rank).default_learning_rate for rank in (None, 16, 128)} == {2.5e-4}
    assert CURLoRAConfig(alpha=32).default_learning_rate == 2.5e-4 / 32
    assert "default_learning_rate" not in CURLoRAConfig().to_dict()


def test_a_saved_config_holds_its_rank_so_a_new_default_cannot_change_it(tmp_path, monkeypatch):
    config = CURLoRAConfig(target_modules=["q_proj"], seed=3)
    config.save_pretrained(tmp_path)
    monkeypatch.setattr("chunk_trl.curlora.config.DEFAULT_RANK", 7)
    assert CURLoRAConfig.from_pretrained(tmp_path) == config
