"""The model card, and what the base's licence asks of a model made from it: its files, and for some, a name.

The card holds no date, so that pushing the same model twice makes no second commit."""

import math
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from chunk_trl.artifacts import figures
from chunk_trl.artifacts.check.check_model import CheckResult, printable
from chunk_trl.artifacts.fingerprint import provenance
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.artifacts.gguf.export import Checked
from chunk_trl.artifacts.objections import objections_to
from chunk_trl.criterion import Criterion
from chunk_trl.errors import InputError
from chunk_trl.hub.card_edits import Card
from chunk_trl.model_folder import files
from chunk_trl.model_folder.source import find_base, is_hub_id

_TASKS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "text-classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "token-classification"),
    "ForQuestionAnswering": ("AutoModelForQuestionAnswering", "question-answering"),
    "ForMaskedLM": ("AutoModelForMaskedLM", "fill-mask"),
    "ForCausalLM": ("AutoModelForCausalLM", "text-generation"),
    "LMHeadModel": ("AutoModelForCausalLM", "text-generation"),
}
_POSIX_PATH = r"~?(?:/[^\s/'\"]+){2,}/?"
_WINDOWS_PATH = r"(?:[A-Za-z]:|\\)[\\/]+(?:[^\\/:'\"\n]+[\\/]+)*[^\s'\"]*"
_LOCAL_PATH = re.compile(rf"(?<![\w:/.<])(?:{_POSIX_PATH}|{_WINDOWS_PATH})")
_SNIPPET = """from transformers import {loader}, AutoTokenizer

repo = "{repo_id}"
tokenizer = AutoTokenizer.from_pretrained(repo{revision})
model = {loader}.from_pretrained(repo{revision})
{inputs}
{outputs}"""
_MULTIMODAL = ("image-text-to-text", "any-to-any")
_QUESTION = '"What is the capital of France?"'
_CHAT = """messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_TEXT = """inputs = tokenizer("The capital of France is", return_tensors="pt")"""
_GENERATE = """output = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(output[0{answer}], skip_special_tokens=True))"""
_SENTENCE = """inputs = tokenizer("Marie Curie left Warsaw for Paris.", return_tensors="pt")"""
_PREDICT = {
    "text-classification": (
        _SENTENCE,
        """logits = model(**inputs).logits[0].tolist()
print({model.config.id2label[index]: logit for index, logit in enumerate(logits)})""",
    ),
    "token-classification": (
        _SENTENCE,
        """tags = model(**inputs).logits[0].argmax(-1).tolist()
print([(token, model.config.id2label[tag]) for token, tag in zip(inputs.tokens(), tags)])""",
    ),
    "question-answering": (
        """inputs = tokenizer("Where did she go?", "Marie Curie left Warsaw for Paris.", return_tensors="pt")""",
        """output = model(**inputs)
print(tokenizer.decode(inputs["input_ids"][0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))""",
    ),
}
_NAME_RULE = re.compile(r"""include\W+(\w[\w .]{0,20}?)\W+at the beginning of any such AI model name""")
# For a base whose card names its licence, and whose repo does not hold the text.
_NAME_PREFIXES = {"llama3": "Llama 3", **dict.fromkeys(("llama3.1", "llama3.2", "llama3.3", "llama4"), "Llama")}


def inline(value: Any) -> str:
    """Text for a heading, a sentence or a table cell, which Markdown and HTML leave as it is."""
    text = " ".join(printable(str(value)).split())
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|#~$]", lambda match: "\\" + match[0], text)


def block(text: str, language: str = "text") -> str:
    """A code block whose fence is longer than any that `text` holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
    lines = [header, ("---",) * len(header), *(map(inline, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass(frozen=True)
class Facts:
    base: dict[str, Any]
    run: dict[str, Any]
    report: dict[str, Any]
    merge: dict[str, Any] | None
    quantization: str | None
    config: dict[str, Any]
    has_template: bool
    has_plot: bool
    objections: list[str]
    name_prefix: str | None = None
    """What the licence wants the name to begin with."""
    evaluation: dict[str, Any] | None = None
    """The figures of `chunk-trl eval`."""
    gguf: dict[str, list[str]] = field(default_factory=dict)
    """By file, what `gguf_row` gives."""

    @property
    def lacks_licence(self) -> bool:
        return not (self.base["licence"] or self.base.get("from_scratch"))


def _base_licence(base: dict[str, Any]) -> dict[str, Any]:
    try:
        return provenance.licence_in(find_base(base["name"], base["revision"]).file(files.CARD))
    except (InputError, OSError):
        return {}


def gather(folder: Path) -> Facts:
    """What `folder` says about its model. Another tool's card is read for its base, licence and data sets."""
    fingerprint, merge = read_fingerprint(folder), files.read_record(folder / files.MERGE_RECORD)
    earlier = provenance.card_metadata(folder / files.CARD)
    named, datasets = earlier.get("base_model"), earlier.get("datasets")
    datasets = [datasets] if isinstance(datasets, str) else datasets if isinstance(datasets, list) else []
    bases = [record["base"] for record in (fingerprint, merge) if record]
    if not bases:
        licence = provenance.licence_in(folder / files.CARD)
        bases = [{"name": named if is_hub_id(named) else None, "revision": None, "licence": licence}]
    base = next((base for base in bases if base["name"]), bases[-1])
    if base.get("ancestor"):
        base = {**base, **base["ancestor"]}
    if base["name"] and not base["licence"]:
        base = {**base, "licence": _base_licence(base)}
    unknown: dict[str, Any] = {"method": None, "settings": {}, "datasets": provenance.public_datasets(datasets)}
    tokenizer = files.read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    return Facts(
        base=base,
        run=(fingerprint or merge or {}).get("run", unknown),
        report=files.read_json(folder / files.REPORT) if (folder / files.REPORT).is_file() else {},
        merge=merge,
        quantization=fingerprint["quantization"] if fingerprint else None,
        config=files.read_json(folder / files.CONFIG) if (folder / files.CONFIG).is_file() else {},
        has_template=(folder / "chat_template.jinja").is_file() or bool(tokenizer.get("chat_template")),
        has_plot=(folder / files.PLOT).is_file(),
        objections=objections_to(folder),
    )


def _task(config: dict[str, Any]) -> tuple[str, str | None]:
    name = str((config.get("architectures") or ["ForCausalLM"])[0])
    if name.endswith("ForConditionalGeneration"):
        if config.get("is_encoder_decoder"):
            return "AutoModelForSeq2SeqLM", "text-generation"
        if config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return "AutoModelForImageTextToText", "image-text-to-text"
        return "AutoModelForMultimodalLM", "any-to-any"
    return next((task for suffix, task in _TASKS.items() if name.endswith(suffix)), ("AutoModel", "feature-extraction"))


def _usage(facts: Facts, repo_id: str, revision: str | None, *, wants_parts: bool) -> str:
    loader, pipeline = _task(facts.config)
    generates = pipeline in ("text-generation", *_MULTIMODAL)
    answer = "" if facts.config.get("is_encoder_decoder") else ', inputs["input_ids"].shape[1] :'
    if generates:
        chat = _CHAT.replace(_QUESTION, f'[{{"type": "text", "text": {_QUESTION}}}]') if wants_parts else _CHAT
        inputs, outputs = chat if facts.has_template else _TEXT, _GENERATE.format(answer=answer)
    else:
        inputs, outputs = _PREDICT.get(pipeline or "", (_SENTENCE, "print(model(**inputs))"))
    at = f", revision={revision!r}" if revision else ""
    return _SNIPPET.format(loader=loader, repo_id=repo_id, revision=at, inputs=inputs, outputs=outputs)


def _numbers(values: Any) -> dict[str, float]:
    items = values.items() if isinstance(values, dict) else ()
    return {name: value for name, value in items if type(value) in (int, float) and math.isfinite(value)}


def _results(report: dict[str, Any]) -> dict[str, float]:
    name = Criterion.read(report).name
    before, after = (report.get(f"eval_{name}_{when}") for when in ("before", "after"))
    return _numbers({f"held-out {name} before": before, f"held-out {name}": after}) | _numbers(report.get("metrics"))


def _metadata(facts: Facts) -> dict[str, Any]:
    figure = Criterion.read(facts.report).name
    metrics = [figure] * (f"held-out {figure}" in _results(facts.report)) + [*_numbers(facts.report.get("metrics"))]
    method = {"CURLoRA": ["curlora"], "LoRA": ["lora"]}.get(facts.run["method"], [])
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=_task(facts.config)[1],
        base_model=facts.base["name"],
        base_model_relation="finetune" if facts.base["name"] else None,
        datasets=facts.run["datasets"] or None,
        metrics=[name for name in metrics if re.fullmatch(r"[\w.-]+", name)] or None,
        tags=["chunk-trl", *method, *["gguf"] * bool(facts.gguf)],
        **facts.base["licence"],
    ).to_dict()


def _introduction(facts: Facts) -> str:
    name, revision = facts.base["name"], facts.base["revision"]
    base = f"[{inline(name)}](https://huggingface.co/{name})" if name else "a model that is not named here"
    at = f" at revision {inline(revision[:12])}" if revision else ""
    through = ", by way of an earlier run" if facts.base.get("ancestor") else ""
    sentences = ["Trained from scratch." if facts.base.get("from_scratch") else f"A fine-tune of {base}{at}{through}."]
    if facts.run["method"]:
        on = f", with the base in {inline(facts.quantization)} precision" if facts.quantization else ""
        sentences.append(f"Method: {inline(facts.run['method'])}{on}.")
    if facts.merge:
        dtype, lost = inline(facts.merge["dtype"]), facts.merge["rounded_away"]
        sentences.append(f"The adapter is merged into {dtype} weights, which round away {lost:.1%} of its update.")
        if facts.merge.get("base_weights") == "quantized":
            sentences.append("They hold the base's quantized values, which it trained on.")
    if facts.run["datasets"]:
        sentences.append(f"Data: {', '.join(map(inline, facts.run['datasets']))}.")
    if facts.lacks_licence:
        sentences.append("The base's licence could not be read; it applies to this model all the same.")
    if facts.name_prefix in ("Llama", "Llama 3"):  # the same licences ask for this sentence
        sentences.append(f"Built with {'Meta ' * (facts.name_prefix == 'Llama 3')}{facts.name_prefix}.")
    return " ".join(sentences)


def _evaluation(record: dict[str, Any]) -> list[str]:
    other = inline(record["compared_with"]) if record["compared_with"] else "its base"
    how = f"`chunk-trl eval` compared this model with {other}. {figures.method(record)}"
    return ["## Evaluation", how, _table(figures.HEADER, figures.table(record))]


def gguf_row(checked: Checked) -> list[str]:
    remarks = [f"{row.name}: {row.detail}" for row in checked.check.findings if row.status in ("warn", "skip")]
    measured = (f"{checked.kl_divergence:.2g}", f"{checked.top_token_agreement:.0%}")
    return [*measured, _LOCAL_PATH.sub("(path)", ". ".join(["passed", *remarks]))]


def _gguf(results: dict[str, list[str]]) -> list[str]:
    rows = [(name, *row) for name, row in results.items()]
    how = "Each file was run in llama.cpp and compared with the model above. The `Modelfile` is for Ollama."
    return ["## GGUF", how, _table(("File", "KL divergence (nats a token)", "Same top token", "Check"), rows)]


def write_card(facts: Facts, check: CheckResult, repo_id: str, revision: str | None = None) -> Card:
    warnings = [f"> **Warning: {inline(objection)}.**" for objection in facts.objections]
    if not check.passed:
        failed = ", ".join(finding.name for finding in check.failures)
        warnings.insert(0, f"> **This model failed its check ({failed}) and was pushed with `--force`.**")
    parts = [f"# {inline(repo_id.rpartition('/')[2])}", *warnings]
    parts += [
        _introduction(facts),
        "## Use",
        block(_usage(facts, repo_id, revision, wants_parts=check.wants_parts), "python"),
    ]
    if _task(facts.config)[1] in _MULTIMODAL:
        checked = "Text and an image were" if any(row.name == "image" for row in check.findings) else "Only text was"
        parts.append(f"For input other than text, load `AutoProcessor` in place of the tokenizer. {checked} checked.")

    # The report has the values that the trainer chose where the user left them at "auto".
    settings = facts.run["settings"] | _numbers({"steps": facts.report.get("steps")})
    if isinstance(chunks := facts.report.get("chunks"), dict) and "chunk_num" in settings:
        chosen = {"chunk_num": chunks.get("chunk_num"), "chunk_update_interval": chunks.get("interval")}
        settings |= _numbers({**chosen, "coverage": facts.report.get("coverage")})
    results = [(name, f"{value:.4g}") for name, value in _results(facts.report).items()]
    if isinstance(forgetting := facts.report.get("forgetting"), dict):
        settings |= _numbers({"replay_share": forgetting.get("replay_share")})
        name = "forgetting: divergence from the base on its own samples, nats a token"
        results += [(name, f"{value:.3g}") for value in _numbers({name: forgetting.get("divergence")}).values()]
    if isinstance(facts.report.get("verdict"), str):
        results.append(("verdict", facts.report["verdict"]))
    training = [
        settings and _table(("Setting", "Value"), list(settings.items())),
        results and _table(("Result", "Value"), results),
        facts.has_plot and f"![Training loss]({files.PLOT})",
    ]
    if any(training):
        parts += ["## Training", *(part for part in training if isinstance(part, str))]

    parts += _evaluation(facts.evaluation) if facts.evaluation else []
    parts += _gguf(facts.gguf) if facts.gguf else []

    rows = [(row.name, row.status, _LOCAL_PATH.sub("(path)", f"{row.detail}. {row.cause}")) for row in check.findings]
    how = "Before the upload, `chunk-trl check` loaded these files in a fresh process with plain transformers."
    parts += ["## Check", how, _table(("Check", "Result", "Detail"), rows)]
    if check.samples:
        parts.append("## Samples")
        parts += [] if _task(facts.config)[1] in _PREDICT else ["Decoded greedily; a long answer is cut off."]
        parts += ["System prompt:", block(check.system)] if check.system else []
        for sample in check.samples:
            parts += ["Prompt:", block(sample["prompt"]), "Answer:", block(sample["answer"])]
    return Card(_metadata(facts), parts, warnings)


def add_licence_files(base: dict[str, Any], staged: Path) -> None:
    """Fetch those of the base's that the model's folder lacks. `base` is as a fingerprint describes it."""
    if not base["name"]:
        return
    with suppress(InputError):  # A base that is out of reach leaves the card without a licence, which is warned of.
        source = find_base(base["name"], base["revision"])
        for name in files.LICENCES:
            if not (staged / name).exists() and (path := source.file(name)):
                shutil.copyfile(path, staged / name)


def name_prefix(base: dict[str, Any], staged: Path) -> str | None:
    """The words that the licence wants a derived model's name to begin with."""
    for path in (staged / name for name in files.LICENCES):
        if path.is_file() and (rule := _NAME_RULE.search(" ".join(path.read_text("utf-8", "replace").split()))):
            return rule[1]
    named = (str(base["licence"].get(key)) for key in ("license", "license_name"))
    return next((_NAME_PREFIXES[name] for name in named if name in _NAME_PREFIXES), None)


def name_warning(prefix: str | None, repo_id: str) -> str | None:
    name = repo_id.rpartition("/")[2]
    if prefix is None or _letters(name).startswith(_letters(prefix)):
        return None
    return (
        f'the licence of the base asks that the name of a model made from it begin with "{prefix}" if it is shared, '
        f"and {name} does not; {prefix.replace(' ', '-')}-{name} would."
    )


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
