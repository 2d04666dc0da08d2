"""What the Hub refuses, and what a licence or a poor run asks of a push."""

import json

import pytest
from huggingface_hub import HfApi, ModelCard

from chunk_trl import publish
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub.access import check_access
from tests.artifacts.runs import chat_tokenizer, contents, finish, load_whole, save_base

REPO = "tester/model"
FULL = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"


def push(folder, repo_id=REPO):
    return publish(folder, repo_id, max_new_tokens=1)


def card_of(hub, repo_id=REPO):
    return ModelCard(hub.repos[repo_id].files["README.md"].decode())


def break_transfers(monkeypatch, *errors):
    errors, upload = list(errors), HfApi.preupload_lfs_files

    def broken(*args, **kwargs):
        if errors:
            raise errors.pop(0)
        upload(*args, **kwargs)

    monkeypatch.setattr(HfApi, "preupload_lfs_files", broken)


def test_a_transfer_that_xet_reports_as_broken_is_retried(run, hub, waits, monkeypatch):
    break_transfers(monkeypatch, ConnectionError("Network error: Request middleware error"), TimeoutError("Timeout"))
    push(run.folder)
    assert waits == [1, 2] and "model.safetensors" in hub.repos[REPO].files


@pytest.mark.parametrize("route", ["batch", "commit", "xet"])
def test_a_full_quota_is_not_blamed_on_the_token(run, hub, waits, monkeypatch, route):
    hub.fail(route, (403, {"X-Error-Message": FULL}))
    if route == "xet":
        break_transfers(monkeypatch, ConnectionError(f"403 Forbidden: {FULL}"))
    with pytest.raises(RunError, match=r"storage quota on the Hub is used up.*storage limit reached") as raised:
        push(run.folder)
    assert "token" not in str(raised.value).partition("To finish")[0] and not waits


@pytest.mark.parametrize("exists", [False, True])
def test_a_fine_grained_token_for_another_repo_is_refused_before_training(hub, exists):
    def grant(kind, name):
        hub.fine_grained = {"scoped": [{"entity": {"type": kind, "name": name}, "permissions": ["repo.write"]}]}

    if exists:
        hub.add_repo(REPO)
    for other in (("model", "tester/other"), ("org", "testers-team"), ("dataset", REPO)):
        grant(*other)
        with pytest.raises(InputError, match=f"fine-grained token has no permission to write to {REPO}"):
            check_access(REPO)
    for own in (("user", "Tester"), ("model", REPO)):
        grant(*own)
        check_access(REPO)


def test_a_card_that_the_hub_refuses_stops_the_push_before_anything_is_made_or_sent(run, hub):
    hub.fail("validate", 400)
    with pytest.raises(RunError, match="refuses the model card's metadata"):
        push(run.folder)
    assert hub.requests == ["validate"]


@pytest.mark.parametrize(
    ("licence", "text", "prefix"),
    [
        ("apache-2.0", "Apache License", None),
        ("llama3.2", "Llama 3.2 Community License", "Llama"),
        ("other", "you shall also include “Llama 3” at the beginning of any\nsuch AI model name.", "Llama 3"),
    ],
)
def test_a_full_fine_tune_goes_up_with_the_licence_of_its_base(tmp_path, hub, capsys, licence, text, prefix):
    legal = {"LICENSE": text.encode(), "NOTICE": b"Made by the maker."}
    readme = {"README.md": f"---\nlicense: {licence}\n---\n".encode()}
    hub.add_repo("maker/base", contents(save_base(tmp_path / "base")) | legal | readme)
    finish(load_whole("maker/base"), chat_tokenizer(), tmp_path / "run", 0.01)
    push(tmp_path / "run")
    assert legal.items() <= hub.repos[REPO].files.items()
    assert (f'begin with "{prefix}"' in capsys.readouterr().out) == ("Built with" in card_of(hub).text) == bool(prefix)
    if prefix:
        push(tmp_path / "run", "tester/llama-3-mine")
        assert "begin with" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("report", "said"),
    [
        ({"verdict": "diverged"}, "diverged"),
        ({"verdict": "not learning"}, "not learning"),
        ({"verdict": "overfitting since step 2", "eval_loss_before": 2.0, "eval_loss_after": 2.1}, "worse than its"),
        ({"warnings": ["All 12 held-out rows got the same answer: the model has not learned."]}, "the same answer"),
        ({"metrics": {"reward_accuracy": 0.0}}, "reward accuracy 0"),
        ({"verdict": "converged", "eval_loss_before": 2, "eval_loss_after": 1, "metrics": {"reward_accuracy": 1}}, ""),
    ],
)
def test_a_poor_run_can_be_pushed_by_hand_and_its_card_opens_with_what_is_wrong(run, hub, report, said):
    (run.folder / "report.json").write_text(json.dumps(report))
    push(run.folder)
    opening = card_of(hub).text.strip().split("\n\n")[1]
    assert said in opening and opening.startswith("> **Warning") == bool(said)
