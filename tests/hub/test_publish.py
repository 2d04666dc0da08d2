import json
import re
import shlex
import shutil
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from huggingface_hub.utils import _http
from markdown_it import MarkdownIt

from chunk_trl import check_model, merge_adapter, publish
from chunk_trl.artifacts.check.check_model import CheckResult, printable
from chunk_trl.artifacts.check.findings import Finding
from chunk_trl.artifacts.staging import stage
from chunk_trl.commands.check import main as check_command
from chunk_trl.commands.merge import main as merge_command
from chunk_trl.commands.push import main as push_command
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub.access import check_access
from chunk_trl.hub.card import gather, write_card
from chunk_trl.model_folder import shards
from tests.artifacts.runs import adapter_run, contents, edit_json, full_run, load_whole, logits, save_base
from tests.loopback_hub import READ_TOKEN, TOKEN

REPO = "tester/model"
OLD = {"model.safetensors": b"old weights", "notes.txt": b"mine"}


def push(folder, repo_id=REPO, **options):
    return publish(folder, repo_id, max_new_tokens=1, **options)


@pytest.fixture(autouse=True)
def no_waiting_in_the_client(monkeypatch):
    monkeypatch.setattr(_http, "time", SimpleNamespace(**{**vars(time), "sleep": lambda _: None}))


def test_an_adapter_is_merged_and_pushed_in_one_commit_to_a_private_repo(run, hub, tmp_path):
    before = contents(tmp_path)
    result = push(run.folder)
    assert hub.requests.count("commit") == 1 and hub.repos[REPO].private
    assert result.commit == hub.repos[REPO].branches["main"] and result.check.passed
    assert contents(tmp_path) == before
    torch.testing.assert_close(logits(load_whole(REPO)), logits(run.model))
    assert push(run.folder).commit == result.commit and hub.requests.count("commit") == 1


def test_a_download_of_the_repo_can_be_checked_again(run, hub, tmp_path):
    push(run.folder)
    (tmp_path / "download").mkdir()
    for name, content in hub.repos[REPO].files.items():
        (tmp_path / "download" / name).write_bytes(content)
    assert {finding.status for finding in check_model(tmp_path / "download", max_new_tokens=1).findings} == {"pass"}


def test_stale_files_go_in_the_same_commit_and_the_users_own_stay(run, hub, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    stale = [
        "adapter_config.json",
        "adapter_model.safetensors",
        "added_tokens.json",
        "model-00001-of-00009.safetensors",
    ]
    stale += ["model.safetensors", "pytorch_model.bin", "ref/adapter_model.safetensors"]
    kept = ["models/other.safetensors", "notes.txt"]
    repo = hub.add_repo(REPO, dict.fromkeys(stale + kept, b"old"))
    result = push(run.folder)
    assert result.deleted == stale and len(repo.commits) == 2
    assert sorted(repo.files) == sorted(result.files + kept)
    torch.testing.assert_close(logits(load_whole(REPO)), logits(run.model))


def test_only_model_files_go_and_they_hold_no_path_or_token(tmp_path, hub):
    run = full_run(tmp_path)
    for name in (
        "checkpoint-1/model.safetensors",
        "ref/adapter_model.safetensors",
        "optimizer.pt",
        "training_args.bin",
        ".env",
        "a.jsonl",
    ):
        (run.folder / name).parent.mkdir(exist_ok=True)
        (run.folder / name).write_text(TOKEN)
    (run.folder / "report.json").write_text(json.dumps({"base_model": run.base, "datasets": [run.base]}))
    edit_json(run.folder / "config.json", _name_or_path=run.base)
    edit_json(run.folder / "tokenizer_config.json", name_or_path=run.base, merges_file=f"{run.base}/gone", token=TOKEN)
    push(run.folder)
    sent = hub.repos[REPO].files
    assert sorted(sent) == [
        ".gitattributes",
        "README.md",
        "chat_template.jinja",
        "config.json",
        "fingerprint.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert not [
        name for name, content in sent.items() if tmp_path.name.encode() in content or TOKEN.encode() in content
    ]


def test_pickled_weights_are_refused(tmp_path, hub):
    run = full_run(tmp_path)
    (run.folder / "model.safetensors").rename(run.folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="never pushed"):
        push(run.folder, force=True)
    assert not hub.requests


def test_a_failed_check_sends_nothing_unless_forced_and_then_the_card_says_so(run, hub, tmp_path):
    merged = merge_adapter(run.folder, tmp_path / "merged").folder
    shutil.copy(f"{run.base}/model.safetensors", merged)
    with pytest.raises(RunError, match=r"Nothing was sent.*was not applied"):
        push(merged)
    assert not hub.requests
    push(merged, force=True)
    assert b"failed its check (fingerprint, update) and was pushed with `--force`" in hub.repos[REPO].files["README.md"]


def test_a_dry_run_lists_what_would_go_and_needs_no_token(run, hub, monkeypatch, capsys):
    repo = hub.add_repo(REPO, {"adapter_config.json": b"{}"}, private=False)
    monkeypatch.delenv("HF_TOKEN")
    assert push_command([str(run.folder), REPO, "--dry_run", "--public", "--max_new_tokens=1"]) == 0
    printed = capsys.readouterr().out
    assert "add     model.safetensors" in printed and "remove  adapter_config.json" in printed
    assert set(hub.requests) == {"info", "tree"} and len(repo.commits) == 1


def test_a_repo_is_public_only_if_asked_and_a_branch_leaves_main_alone(run, hub):
    assert push_command([str(run.folder), "model", "--public", "--revision", "trial", "--max_new_tokens=1"]) == 0
    repo = hub.repos[REPO]
    assert not repo.private and list(repo.files) == [".gitattributes"]
    assert "model.safetensors" in repo.commits[repo.branches["trial"]]


@pytest.mark.parametrize("revision", [None, "trial"])
def test_a_public_repo_is_refused_unless_public_is_said(run, hub, capsys, revision):
    repo = hub.add_repo(REPO, private=False)
    for attempt in (partial(check_access, REPO), partial(push, run.folder), partial(push, run.folder, private=True)):
        with pytest.raises(InputError, match=r"exists and is public.*--public.*--hub_private_repo false"):
            attempt(revision=revision)
    push(run.folder, dry_run=True)
    assert "would be refused: tester/model exists and is public" in capsys.readouterr().out
    assert len(repo.commits) == len(repo.branches) == 1 and not hub.blobs
    check_access(REPO, private=False)
    assert push(run.folder, private=False, revision=revision).commit == repo.branches[revision or "main"]


def test_the_card_holds_the_models_words_only_in_answer_to_the_users_prompts(run, hub):
    samples = publish(run.folder, REPO, max_new_tokens=8, system="Be brief.").check.samples
    assert len(samples) == 3 and b"Answer:" not in hub.repos[REPO].files["README.md"]
    sent = b"".join(hub.repos[REPO].files.values())
    assert not [sample for sample in samples if printable(sample["answer"]).encode() in sent]
    (sample,) = publish(run.folder, REPO, max_new_tokens=8, prompts=["Who?"]).check.samples
    assert printable(sample["answer"]) in hub.repos[REPO].files["README.md"].decode()


def test_the_card_has_its_metadata_results_and_a_snippet_that_runs(tmp_path, hub, capsys):
    base = {**contents(save_base(tmp_path / "base")), "README.md": b"---\nlicense: mit\n---\n"}
    hub.add_repo("maker/base", base)
    args = SimpleNamespace(learning_rate=0.003, max_steps=7, hub_token=TOKEN, output_dir=str(tmp_path))
    run = adapter_run(tmp_path, base="maker/base", args=args, datasets=["maker/data"])
    (run.folder / "report.json").write_text(json.dumps({"eval_loss_after": 1.25, "metrics": {"perplexity": 3.49}}))
    (run.folder / "training_loss.png").write_bytes(b"plot")
    push(run.folder)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert card.data.to_dict() == {
        "base_model": "maker/base",
        "base_model_relation": "finetune",
        "license": "mit",
        "datasets": ["maker/data"],
        "metrics": ["loss", "perplexity"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["chunk-trl", "curlora"],
    }
    for part in (
        "Method: CURLoRA",
        r"| learning\_rate | 0.003 |",
        "| held-out loss | 1.25 |",
        "(training_loss.png)",
        "| fingerprint | pass |",
    ):
        assert part in card.text
    assert hub.repos[REPO].files["training_loss.png"] == b"plot"
    names = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    torch.testing.assert_close(logits(names["model"]), logits(run.model))


def test_names_and_prompts_in_the_card_stay_text(run, hub):
    odd = "```\n# Title | <b>bold</b> [link](x) ![image](y)\n---\n````"
    (run.folder / "report.json").write_text(json.dumps({"verdict": odd, "metrics": {odd: 1}}))
    push(run.folder, "tester/my_fine_model_", prompts=[odd], system=odd)
    card = ModelCard(hub.repos["tester/my_fine_model_"].files["README.md"].decode())
    tokens = MarkdownIt().enable("table").parse(card.text)
    assert [token.content for token in tokens if token.type == "fence"].count(odd + "\n") == 2
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert [span.content for span in spans].count(" ".join(odd.split())) == 2 and card.data.metrics is None


@pytest.mark.parametrize(
    ("route", "fault", "pause"),
    [
        ("commit", 500, [1]),
        ("commit", "drop", [1]),
        ("commit", "drop after", [1]),
        ("commit", (429, {"Retry-After": "40"}), [40]),
        ("create", (429, {"RateLimit": '"api";r=0;t=55'}), [55]),
        ("create", "drop after", [1]),
        ("put", "drop", []),
        ("validate", 503, [1]),
    ],
    ids=str,
)
def test_a_passing_fault_is_retried_and_gives_one_commit(run, hub, waits, route, fault, pause):
    hub.fail(route, fault)
    result = push(run.folder)
    assert waits == pause and not hub.faults[route]
    assert len(hub.repos[REPO].commits) == 2 and result.commit == hub.repos[REPO].branches["main"]


@pytest.mark.parametrize(
    ("route", "faults", "message", "puts"),
    [
        ("commit", [503] * 6, r"server error \(503\)", 1),
        ("commit", ["drop"] * 6, "connection to the Hub failed", 1),
        ("commit", [(429, {"Retry-After": "3600"})], "rate limit.*3600 seconds.*as it was", 1),
        ("commit", [403], "no permission.*as it was", 1),
        ("put", ["drop"] * 36, "connection to the Hub failed.*as it was", 37),
    ],
)
def test_a_lasting_fault_leaves_the_repo_and_the_named_command_finishes(run, hub, route, faults, message, puts):
    repo = hub.add_repo(REPO, OLD)
    hub.fail(route, *faults)
    with pytest.raises(RunError, match=message) as raised:
        push(run.folder)
    assert repo.files == OLD
    assert (
        push_command([*shlex.split(re.search("`chunk-trl push (.*)`", str(raised.value))[1]), "--max_new_tokens=1"])
        == 0
    )
    assert len(repo.commits) == 2 and hub.requests.count("put") == puts


def test_a_commit_that_comes_between_is_seen_and_its_stale_file_removed(run, hub):
    repo = hub.add_repo(REPO, OLD)
    hub.fail("commit", lambda: repo.commit({**OLD, "adapter_config.json": b"{}"}))
    push(run.folder)
    assert "adapter_config.json" not in repo.files and hub.requests.count("commit") == 2


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_arrived_changed_is_reported(run, hub, name):
    repo = hub.add_repo(REPO)
    hub.fail("tree", lambda: None, lambda: repo.files.update({name: repo.files[name][::-1]}))
    with pytest.raises(RunError, match=f"differs from this machine in {name}"):
        push(run.folder)


def test_without_a_token_nothing_starts(run, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    for attempt in (lambda: push(run.folder), lambda: check_access(REPO)):
        with pytest.raises(InputError, match="hf auth login"):
            attempt()
    assert not hub.requests


@pytest.mark.parametrize(
    ("repo_id", "token", "before_training", "at_the_push"),
    [
        (REPO, "made-up-expired-token", "does not accept the token", "does not accept the token"),
        (REPO, READ_TOKEN, "can only read", "no permission"),
        ("stranger/new", TOKEN, "can write under tester, testers-team", "no permission"),
        ("stranger/old", TOKEN, "no permission", "no permission"),
    ],
)
def test_a_token_without_permission_is_found_out(run, hub, waits, repo_id, token, before_training, at_the_push):
    repo = hub.add_repo("stranger/old", OLD)
    with pytest.raises(InputError, match=before_training):
        check_access(repo_id, token=token)
    with pytest.raises(RunError, match=at_the_push) as raised:
        push(run.folder, repo_id, token=token)
    assert list(hub.repos) == ["stranger/old"] and repo.files == OLD and not waits and token not in str(raised.value)


def test_the_token_test_creates_nothing_and_reads_fine_grained_grants(hub):
    for repo_id in (REPO, "model", "testers-team/model"):
        check_access(repo_id)
    assert not hub.repos
    hub.fine_grained = {"scoped": [{"permissions": ["repo.content.read"]}]}
    with pytest.raises(InputError, match="fine-grained"):
        check_access(REPO)


def test_a_hub_that_is_down_does_not_stop_training(hub, capsys):
    hub.fail("whoami", *[503] * 6)
    check_access(REPO)
    assert "could not be tested" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "argv", "message"),
    [
        (push_command, ["a/b/c"], "not a repo id"),
        (push_command, [REPO, "--dryrun"], r"did you mean --dry_run\?"),
        (push_command, [REPO, "--max_new_tokens", "0"], "1 or more"),
        (check_command, ["--prompt", " "], "--prompt is empty"),
        (merge_command, [], "OUT_DIR"),
    ],
)
def test_wrong_arguments_are_named(run, command, argv, message):
    with pytest.raises(InputError, match=message):
        command([str(run.folder), *argv])


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("merges_file", r"C:\Users\Ada L\merges.txt"),
        ("source", "D:/Users/Ada L/base"),
        ("source", r"\\nas\home\Ada L\base"),
        ("vocab_file", r"..\Ada L\vocab.json"),
    ],
)
def test_a_windows_path_is_taken_out_of_the_configs(tmp_path, key, path):
    folder = Path(save_base(tmp_path / "model"))
    edit_json(folder / "tokenizer_config.json", **{key: path}, prefix="Q: a/b", separator="\\n")
    clean = json.loads((folder / "tokenizer_config.json").read_text())
    del clean[key]
    stage(folder, tmp_path / "staged")
    assert json.loads((tmp_path / "staged/tokenizer_config.json").read_text()) == clean


def test_a_windows_path_in_a_finding_stays_out_of_the_card(run):
    detail = r"OSError: 'C:\\Users\\Ada L\\base' or \\nas\home\Ada\x.json is gone; see https://example.org/a/b"
    text = "".join(write_card(gather(run.folder), CheckResult([Finding("keys", "fail", detail)]), REPO).paragraphs)
    assert "Ada" not in text and "is gone; see https://example.org/a/b" in text
