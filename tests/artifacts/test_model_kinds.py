"""Encoders with task heads, encoder-decoders, and the adapters that are not a change of weights."""

import re

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from tokenizers import processors
from trl import DPOConfig

from chunk_trl import CURLoRAConfig, check_model, merge_adapter, publish
from chunk_trl.artifacts.saving import require_mergeable
from chunk_trl.errors import InputError
from chunk_trl.planner.objective import objective_of
from tests.artifacts.runs import IDS, adapter_run, chat_tokenizer, contents, edit_json, finish, load_whole, save_base
from tests.tiny import tiny_model, tiny_tokenizer

REPO = "tester/model"
LABELS = {0: "no", 1: "maybe", 2: "yes"}
_BERT = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2)
BASES = {
    "bert": (transformers.AutoModelForPreTraining, _BERT),
    "roberta": (transformers.AutoModelForMaskedLM, _BERT),
    "distilbert": (transformers.AutoModelForMaskedLM, dict(dim=16, hidden_dim=24, n_layers=1, n_heads=2)),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        dict(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0),
    ),
}
TASKS = {
    "SEQ_CLS": (transformers.AutoModelForSequenceClassification, "text-classification"),
    "TOKEN_CLS": (transformers.AutoModelForTokenClassification, "token-classification"),
    "QUESTION_ANS": (transformers.AutoModelForQuestionAnswering, "question-answering"),
    "SEQ_2_SEQ_LM": (transformers.AutoModelForSeq2SeqLM, "text-generation"),
}
ADAPTERS = {
    "curlora": CURLoRAConfig,
    "lora": peft.LoraConfig,
    "adalora": lambda **task: peft.AdaLoraConfig(total_step=4, **task),
    "ia3": peft.IA3Config,
}


def task_run(tmp_path, family, task, method, **head):
    """The output folder, and the live model."""
    pretraining, sizes = BASES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=259, pad_token_id=0, eos_token_id=2, **sizes)
    pretraining.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer = tiny_tokenizer()
    marks = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A </s> $B", marks)
    head = head or (dict(id2label=LABELS) if task.endswith("CLS") else {})
    model = TASKS[task][0].from_pretrained(tmp_path / "base", **head)
    if method:
        model = peft.get_peft_model(model, ADAPTERS[method](task_type=task))
    return tmp_path / "run", finish(model, tokenizer, tmp_path / "run", 0.02)


@torch.no_grad()
def outputs(model):
    output = model(input_ids=IDS, **({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}))
    return {name: values for name, values in output.items() if name.endswith("logits")}


def pushed_card(hub, folder):
    result = publish(folder, REPO, max_new_tokens=2)
    assert not {"fail", "skip"} & {finding.status for finding in result.check.findings}, str(result.check)
    return ModelCard(hub.repos[REPO].files["README.md"].decode())


@pytest.mark.parametrize(
    ("family", "task", "method"),
    [
        *(("distilbert", task, method) for task in list(TASKS)[:3] for method in (None, "curlora")),
        ("bert", "SEQ_CLS", "curlora"),
        ("bert", "SEQ_CLS", "adalora"),
        ("bert", "TOKEN_CLS", "ia3"),
        ("bert", "QUESTION_ANS", "lora"),
        ("roberta", "SEQ_CLS", "curlora"),
        ("roberta", "SEQ_CLS", "lora"),
        *(("t5", "SEQ_2_SEQ_LM", method) for method in (None, "curlora", "ia3")),
    ],
)
def test_a_task_model_is_pushed_and_its_snippet_gives_the_live_model(tmp_path, hub, family, task, method):
    folder, live = task_run(tmp_path, family, task, method)
    card, names = pushed_card(hub, folder), {}
    assert card.data.pipeline_tag == TASKS[task][1]
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    torch.testing.assert_close(outputs(names["model"]), outputs(live))
    assert not task.endswith("CLS") or names["model"].config.id2label == LABELS


def test_a_classifier_shows_its_prediction_and_lost_label_names_are_caught(tmp_path):
    folder, live = task_run(tmp_path, "bert", "SEQ_CLS", None)
    shares = live(**transformers.AutoTokenizer.from_pretrained(folder)("a", "b", return_tensors="pt")).logits.softmax(1)
    answer = check_model(folder, prompts="a\nb").samples[0]["answer"]
    assert answer.startswith(f"{LABELS[int(shares.argmax())]} {shares.max():.0%}, ")
    edit_json(folder / "config.json", id2label={0: "yes", 1: "maybe", 2: "no"})
    assert [finding.name for finding in check_model(folder).failures] == ["labels"]


def test_a_regression_head_passes_in_bf16_and_fails_without_its_adapter(tmp_path):
    folder, _ = task_run(tmp_path, "bert", "SEQ_CLS", "curlora", num_labels=1, problem_type="regression")
    merged = merge_adapter(folder, tmp_path / "merged", dtype="bfloat16").folder
    assert check_model(merged).passed
    model = load_whole(merged, TASKS["SEQ_CLS"][0])
    model.bert = transformers.AutoModel.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    model.save_pretrained(merged)
    assert "fingerprint" in [finding.name for finding in check_model(merged).failures]


def test_an_extractive_answer_is_a_span_of_the_passage(tmp_path):
    folder, _ = task_run(tmp_path, "bert", "QUESTION_ANS", None)
    answer = check_model(folder, prompts="Which?\n0123456789").samples[0]["answer"]
    assert answer and answer in "0123456789"
    assert "from the prompt's second line on, a passage" in check_model(folder, prompts="Which?").failures[0].detail


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=4, task_type="CAUSAL_LM"),
        peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[7], task_type="CAUSAL_LM"),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_an_adapter_that_is_no_change_of_weights_is_saved_but_never_pushed(tmp_path, hub, config):
    run = adapter_run(tmp_path, config)
    assert not (run.folder / "fingerprint.json").exists()
    for refused in (
        lambda: require_mergeable(run.model),
        lambda: check_model(run.folder),
        lambda: publish(run.folder, REPO),
    ):
        with pytest.raises(InputError, match=r"cannot be merged.*`hf upload`"):
            refused()
    assert not hub.requests


def test_dpo_after_a_local_sft_run_keeps_the_first_base_and_its_licence(tmp_path, hub):
    hub.add_repo("maker/base", {**contents(save_base(tmp_path / "base")), "README.md": b"---\nlicense: mit\n---\n"})
    finish(load_whole("maker/base"), chat_tokenizer(), tmp_path / "sft", 0.01)
    args = DPOConfig(str(tmp_path / "dpo"), use_cpu=True, bf16=False)
    finish(
        load_whole(tmp_path / "sft"),
        chat_tokenizer(),
        tmp_path / "dpo",
        0.01,
        args=args,
        objective=objective_of(args).title,
    )
    card = pushed_card(hub, tmp_path / "dpo")
    assert (card.data.base_model, card.data.license) == ("maker/base", "mit")
    assert "by way of an earlier run" in card.text and "| objective | DPO |" in card.text


def test_a_model_built_from_a_config_is_not_called_a_fine_tune(tmp_path, hub):
    finish(tiny_model(), tiny_tokenizer(), tmp_path / "run", 0.01)
    card = pushed_card(hub, tmp_path / "run")
    assert "Trained from scratch." in card.text and "licence" not in card.text and card.data.base_model is None
