from pathlib import Path

from tests.launch.runs import job  # noqa: F401
from tests.tiny import save_tiny


def test_no_file_of_an_older_model_survives_an_overwrite(job):  # noqa: F811
    older = ("merge.json", "vocab.txt", "spiece.model", "chat_template.json", "preprocessor_config.json")
    mine = ("adapter_notes.txt", "model_backup.safetensors")
    job.out.mkdir()
    for name in (*older, *mine):
        (job.out / name).write_text("{}")
    assert job.run("--overwrite_output_dir --max_steps 1 --save_strategy no") == 0
    assert job.files().keys() & {*older, *mine} == set(mine)


def test_an_overwrite_removes_the_older_bases_licence_and_never_the_users(job):  # noqa: F811
    for name in ("LICENSE", "NOTICE"):
        Path(job.model, name).write_text("the base's")
    job.out.mkdir()
    (job.out / "LICENSE").write_text("mine")
    assert job.run("--max_steps 1 --save_strategy no") == 0
    assert (job.files()["LICENSE"], job.files()["NOTICE"]) == (b"mine", b"the base's")
    other = save_tiny(job.folder / "other")
    assert job.run(f"--max_steps 1 --save_strategy no --overwrite_output_dir --model_name_or_path {other}") == 0
    assert job.files()["LICENSE"] == b"mine" and "NOTICE" not in job.files()
