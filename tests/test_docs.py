"""The manual is true: its Python runs, its command lines and YAML parse, and its links lead somewhere."""

import json
import os
import re
import shlex
from pathlib import Path
from string import Template

import datasets
import nbclient
import nbformat
import pytest

from chunk_trl import cli
from chunk_trl.launch.parser.command import CommandParser
from chunk_trl.launch.parser.strict import StrictParser
from tests import loopback_hub
from tests.artifacts.conftest import confined, hub, tools  # noqa: F401
from tests.artifacts.llama_runs import DONE, byte_fallback_tokenizer
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("*.md", "docs/*.md", "benchmarks/*.md", "demo/*.md")
    for path in sorted(ROOT.glob(pattern))
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")


def blocks(page, *languages):
    """Each block's text, after as many empty lines as make a traceback give the page's own line numbers."""
    text = PAGES[page]
    return [
        "\n" * text.count("\n", 0, found.start(2)) + found[2] for found in FENCE.finditer(text) if found[1] in languages
    ]


def pages_with(*languages):
    return [page for page in PAGES if blocks(page, *languages)]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A working directory with a few rows of each demo file, and tiny models in folders named as the Hub ids."""
    tokenizer = byte_fallback_tokenizer()
    model = tiny_model(
        vocab_size=len(tokenizer), eos_token_id=[DONE, 2], hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    for name in MODELS:
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    (tmp_path / "demo").mkdir()
    for file in ROOT.glob("demo/*.jsonl"):
        (tmp_path / "demo" / file.name).write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:20]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path


@pytest.mark.parametrize("page", pages_with("python", "py"))
def test_the_python_blocks_of_a_page_run_in_order(page, checkout, monkeypatch):
    """A block that is fenced as `py` needs a server or llama.cpp, and is only compiled."""
    monkeypatch.setattr(loopback_hub, "USER", "you")
    if any("outputs/adapter" in block for block in blocks(page, "python")):  # which docs/sft.md trains
        flags = "--dataset_name demo/train.jsonl --output_dir outputs/adapter --peft_type lora --max_steps 2"
        assert cli.main(["sft", "--model_name_or_path", MODELS[1], *flags.split()]) == 0
    for block in blocks(page, "py"):
        compile(block, ROOT / page, "exec")
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, ROOT / page, "exec"), names)


@pytest.mark.slow
@pytest.mark.usefixtures("tools")
def test_the_notebook_goes_from_data_to_a_checked_gguf_file(checkout):
    notebook = nbformat.read(ROOT / "notebooks/data_to_gguf.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "outputs go stale: commit it without them"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": checkout}}).execute()

    scores = json.loads((checkout / "outputs/calendar/eval/eval.json").read_text(encoding="utf-8"))
    assert scores["rows"] == 12 and scores["intervals"]["loss"][1] < 0
    assert (checkout / "outputs/calendar.gguf").read_bytes().startswith(b"GGUF")


class Parsed(Exception):
    """A command has accepted its flags, and would now start."""


@pytest.fixture
def parse(monkeypatch):
    def stop_after(read):
        def stopping(*args, **keywords):
            read(*args, **keywords)
            raise Parsed

        return stopping

    for parser in (StrictParser, CommandParser):
        monkeypatch.setattr(parser, "read", stop_after(parser.read))
    monkeypatch.chdir(ROOT)

    def parse(argv):
        with pytest.raises(Parsed):
            pytest.fail(f"`chunk-trl {shlex.join(argv)}` ended with status {cli.main(argv)}")

    return parse


def command_lines(block):
    """The arguments of each `chunk-trl` command in a shell block. A recipe under a launcher counts as its command."""
    variables = dict(re.findall(r'^(\w+)="(.*)"$', block, re.MULTILINE))
    for line in Template(block).safe_substitute(variables).replace("\\\n", " ").splitlines():
        line = re.sub(r"\brecipes/(\w+)\.py\b", r"chunk-trl \1", line)
        words = shlex.split(line, comments=True) if "chunk-trl " in line else []
        if "chunk-trl" in words:
            yield words[words.index("chunk-trl") + 1 :]


def test_command_lines_are_found_behind_pipes_launchers_and_variables():
    block = 'F="--a 1"\necho "x" | chunk-trl chat m  # why\ntorchrun --n 2 recipes/sft.py $F \\\n  --b'
    assert list(command_lines(block)) == [["chat", "m"], ["sft", "--a", "1", "--b"]]


@pytest.mark.parametrize("page", pages_with("sh", "bash", "yaml"))
def test_the_command_lines_and_yaml_of_a_page_parse(page, parse, tmp_path):
    for block in blocks(page, "sh", "bash"):
        for argv in command_lines(block):
            parse(argv)
    for block in blocks(page, "yaml"):
        (tmp_path / "block.yaml").write_text(block, encoding="utf-8")
        parse(["sft", "--config", str(tmp_path / "block.yaml")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", text)):
            name, _, anchor = link.partition("#")
            target = os.path.normpath(Path(page).parent / name) if name else page
            if not (ROOT / target).exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in PAGES["README.md"]] == []


def test_the_code_points_only_to_pages_that_exist():
    files = [
        file
        for pattern in ("chunk_trl/**/*.py", "recipes/**/*.py", "benchmarks/**/*.py")
        for file in ROOT.glob(pattern)
    ]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and named <= PAGES.keys()


def test_every_benchmark_that_the_figures_name_exists():
    folders = "|".join(folder.name for folder in (ROOT / "benchmarks").iterdir() if folder.is_dir())
    scripts = re.findall(rf"`({folders})\.(\w+)", PAGES["docs/figures.md"])
    assert scripts and [each for each in scripts if not (ROOT / "benchmarks/{}/{}.py".format(*each)).exists()] == []
