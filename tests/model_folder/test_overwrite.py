from tests.launch.runs import job  # noqa: F401


def test_no_file_of_an_older_model_survives_an_overwrite(job):  # noqa: F811
    older = ("merge.json", "vocab.txt", "spiece.model", "chat_template.json", "preprocessor_config.json")
    mine = ("adapter_notes.txt", "model_backup.safetensors")
    job.out.mkdir()
    for name in (*older, *mine):
        (job.out / name).write_text("{}")
    assert job.run("--overwrite_output_dir --max_steps 1 --save_strategy no") == 0
    assert job.files().keys() & {*older, *mine} == set(mine)
