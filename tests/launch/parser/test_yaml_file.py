import os

import pytest

from chunk_trl.errors import InputError
from tests.launch.test_flags import parse_yaml


def bomb(level, first="[x]"):
    """Nine levels, each of which names the one before nine times."""
    levels = [f"  a{n}: &a{n} {level.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 10)]
    return "\n".join(["peft_kwargs:", f"  a0: &a0 {first}", *levels])


BAD = {
    "alias bomb": (bomb("[{}]"), "larger than 1 MiB, the limit, once its aliases"),
    "merge bomb": (bomb("{{<<: [{}]}}", "{x: 1}"), "once its aliases"),
    "long text many times": (f"run_name: &a {'x' * 10**4}\nlabel_names: [{'*a, ' * 200}]", "once its aliases"),
    "alias in itself": ("peft_kwargs: &a {x: *a}", "holds itself"),
    "deep": (f"seed: 1\npeft_kwargs: {'[' * 40}{']' * 40}", "line 2 is nested more than 32 levels"),
    "deeper than Python": (f"peft_kwargs:\n  {'- ' * 5000}", "nested more than 32 levels"),
    "large": ("#" * 2**20 + "\nseed: 1", "larger than 1 MiB"),
    "number under env": ("env: {1: x}", "'1' under env is not a variable's name"),
    "list under env": ("env: {[a]: x}", "a key under env"),
    "empty name": ("env: {'': x}", "a key under env"),
    "assignment under env": ("env:\n  A=b:", "'A=b' under env"),
    "list as a variable": ("env: {A: [0, 1]}", "A under env must be one value"),
    "list as a key": ("? [a]\n: 1", "line 1: a key must be a setting's name"),
    "pasted": ("seed:\xa01\nmax_steps: 2\n", "Line 1 has a no-break space"),
    "NUL": ('output_dir: "C:\\0ut"', "line 1 has an escape that is no character"),
    "half a character": ('env: {A: "\\ud800"}', "no character"),
    "beyond Unicode": ('run_name: "\\UFFFFFFFF"', "is not valid YAML"),
    "date for a number": ("max_steps: 2026-02-30", "max_steps must be a whole number"),
    "wrong tag": ("packing: !!bool perhaps", "line 1: YAML cannot read the value of packing"),
    "unknown tag": ("seed: 1\nrun_name: !mine x", "line 2 is not valid YAML"),
    "many digits": (f"peft_kwargs: {{r: {'9' * 5000}}}", "YAML cannot read the value of peft_kwargs"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_file_that_cannot_be_read_is_refused_by_name(tmp_path, case):
    text, message = BAD[case]
    with pytest.raises(InputError) as error:
        parse_yaml(tmp_path, text)
    assert "run.yaml" in str(error.value) and message in str(error.value)


def test_a_date_is_text_and_an_exponent_is_a_number_at_any_depth(tmp_path):
    flags = parse_yaml(tmp_path, "run_name: 2026-02-30\nlr_scheduler_kwargs: {min_lr: 1e-6, day: 2026-13-01}\n")
    assert flags.training.run_name == "2026-02-30"
    assert flags.training.lr_scheduler_kwargs == {"min_lr": 1e-6, "day": "2026-13-01"}


def test_aliases_and_merges_read(tmp_path):
    flags = parse_yaml(tmp_path, "<<: {seed: 1, max_steps: &n 9}\nseed: 2\nsave_steps: *n\n")
    assert (flags.training.seed, flags.training.max_steps, flags.training.save_steps) == (2, 9, 9)


def test_variables_are_set_as_typed_and_only_from_a_good_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CHUNK_TRL_TEST", "old")
    with pytest.raises(InputError):
        parse_yaml(tmp_path, "env: {CHUNK_TRL_TEST: OFF}\nsead: 1\n")
    assert os.environ["CHUNK_TRL_TEST"] == "old"
    parse_yaml(tmp_path, "env: {CHUNK_TRL_TEST: OFF}\n")
    assert os.environ["CHUNK_TRL_TEST"] == "OFF"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert parse_yaml(tmp_path, "run_name: café\r\nseed: 3\r\n".encode(encoding)).training.run_name == "café"
