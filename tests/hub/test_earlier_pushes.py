"""Pushing to a repo that holds an older model, or things that its owner wrote."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from chunk_trl import cli, publish
from chunk_trl.artifacts.objections import leave_objections
from chunk_trl.errors import InputError
from chunk_trl.hub.access import check_access
from tests.artifacts.runs import full_run
from tests.released.runs import HERE

REPO = "tester/model"
OLD_CARD, OLD_MODELFILE = ((HERE / "943627a_pushed" / name).read_bytes() for name in ("card.txt", "Modelfile"))
OLD_GGUF = dict.fromkeys(["model-Q8_0.gguf", "model-F16.gguf", "mmproj-model.gguf"], b"GGUF")
OLD_PUSH = {"README.md": OLD_CARD, "Modelfile": OLD_MODELFILE, "model.safetensors": b"old", **OLD_GGUF}
LIMITS = "## Limits\n\nIt knows no *law*.\nAsk a lawyer.\n\n```sh\necho one\n\necho two\n```"


def push(folder, **options):
    return publish(folder, REPO, max_new_tokens=1, **options)


def edit(repo, name, change):
    repo.commit({**repo.files, name: change(repo.files[name].decode()).encode()})


@pytest.fixture
def other(tmp_path):
    return full_run(tmp_path / "other").folder


@pytest.mark.parametrize(
    "mine",
    [b"# Mine\n\nWords.", b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\nWords\r\n"],
    ids=["plain", "windows"],
)
def test_a_hand_written_card_stays_to_the_byte_but_carries_the_warnings_of_a_poor_model(run, hub, other, mine):
    repo = hub.add_repo(REPO, {"README.md": mine})
    push(run.folder)
    assert repo.files["README.md"] == mine and b"Method: CURLoRA" in repo.files["chunk-trl.md"]
    leave_objections(other, ["the run diverged"])
    push(other)
    assert b"Warning: the run diverged" in repo.files["README.md"] and b"CURLoRA" not in repo.files["chunk-trl.md"]
    push(run.folder)
    assert repo.files["README.md"] == mine and "objections.json" not in repo.files


@pytest.mark.parametrize("mine", [b"caf\xe9\n", b"---\n: [\n---\n"], ids=["latin-1", "broken yaml"])
def test_a_card_that_cannot_be_read_is_left_alone(run, hub, mine):
    repo = hub.add_repo(REPO, {"README.md": mine})
    push(run.folder)
    assert repo.files["README.md"] == mine and "chunk-trl.md" in repo.files


@pytest.mark.parametrize("earlier", ["this release", "943627a"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_what_a_user_adds_to_our_card_stays_in_its_place_and_the_rest_is_renewed(run, hub, other, earlier, newline):
    def annotated(text):
        text = text.replace("## Use\n", f"{LIMITS}\n\n## Use\n").replace("tags:\n", "language:\n- sw\ntags:\n- law\n")
        return (text + "Thanks to all.\n").replace("\n", newline)

    repo = hub.add_repo(REPO, OLD_PUSH if earlier == "943627a" else {})
    if earlier == "this release":
        push(other, prompts=["Who?"])
    edit(repo, "README.md", annotated)
    commit = push(run.folder).commit
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.language, card.data.tags) == (["sw"], ["chunk-trl", "curlora", "law"])

    fresh = hub.add_repo("testers-team/model")
    publish(run.folder, "testers-team/model", max_new_tokens=1)
    wanted = ModelCard(fresh.files["README.md"].decode().replace("testers-team", "tester")).text.partition("<!--")[0]
    assert card.text.partition("<!--")[0] == wanted.replace("## Use\n", f"{LIMITS}\n\n## Use\n") + "Thanks to all.\n\n"
    assert push(run.folder).commit == commit


def test_a_paragraph_of_ours_that_was_reworded_is_the_users(run, hub, other):
    repo = hub.add_repo(REPO, {"README.md": b"---\nlicense: mit\n---\n"})
    push(other)
    edit(repo, "README.md", lambda text: text.replace("Method: full fine-tuning.", "Made for my thesis."))
    push(run.folder)
    card = ModelCard(repo.files["README.md"].decode())
    assert card.data.license == "mit" and "Made for my thesis." in card.text and "Method: CURLoRA" in card.text


def test_the_exports_that_the_last_release_pushed_go_in_the_commit_of_the_new_weights(run, hub):
    repo = hub.add_repo(REPO, OLD_PUSH)
    check_access(REPO)
    assert push(run.folder).deleted == sorted(["Modelfile", *OLD_GGUF]) and len(repo.commits) == 2


@pytest.mark.parametrize(
    "theirs",
    [{"q4/mine.GGUF": b"GGUF"}, {"onnx/model.onnx": b"graph"}, {"Modelfile": OLD_MODELFILE + b"SYSTEM Be kind.\n"}],
    ids=lambda files: next(iter(files)),
)
@pytest.mark.parametrize("choice", ["keep", "delete"])
def test_a_strangers_export_stops_the_push_until_the_user_chooses(run, hub, theirs, choice):
    (name,) = theirs
    repo = hub.add_repo(REPO, {"README.md": OLD_CARD, "model-F16.gguf": b"GGUF", **theirs})
    for attempt in (lambda: check_access(REPO), lambda: push(run.folder, force=True)):
        with pytest.raises(InputError, match=f"holds {name}, which .*--old_exports delete"):
            attempt()
    assert len(repo.commits) == 1 and not hub.blobs
    check_access(REPO, old_exports=choice)
    assert cli.main(["push", str(run.folder), REPO, "--old_exports", choice, "--max_new_tokens=1"]) == 0
    assert repo.files.get(name) == (theirs[name] if choice == "keep" else None) and "model-F16.gguf" not in repo.files


def test_an_export_beside_the_very_same_weights_is_not_in_the_way(run, hub):
    push(run.folder)
    repo = hub.repos[REPO]
    repo.commit({**repo.files, "mine.gguf": b"GGUF"})
    assert push(run.folder, prompts=["Who?"]).deleted == [] and "mine.gguf" in repo.files


def test_a_licence_that_the_owner_put_in_the_repo_stays_and_one_of_ours_is_renewed(run, hub):
    repo = hub.add_repo(REPO, {"LICENSE": b"Mine."})
    for text in ("First.", "Second."):
        for name in ("LICENSE", "NOTICE"):
            Path(run.base, name).write_text(text)
        push(run.folder)
        assert repo.files["LICENSE"] == b"Mine."
        assert repo.files["chunk-trl.LICENSE"] == repo.files["NOTICE"] == text.encode()
