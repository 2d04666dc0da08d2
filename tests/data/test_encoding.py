from importlib.resources import files

import pytest
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from chunk_trl.data import sft_settings
from chunk_trl.errors import InputError
from tests.data.small import answers, chat, learned, merging_tokenizer, prepare, said, with_template, write_jsonl
from tests.tiny import tiny_model, tiny_tokenizer

TALK = chat("first question", "one", "second question", "two")
STOPS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen3_5_nothink": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_1_v2": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "mistral_v3": "</s>",
    "phi3": "<|end|>",
    "cohere2": "<|END_OF_TURN_TOKEN|>",
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "deepseek_r1_distill_v2": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "glm4moe": "<|user|>",
    "gptoss": "<|return|>",
}


def from_rows(tmp_path, rows, *tokenizer, **options):
    return prepare(write_jsonl(tmp_path / "a.jsonl", rows), *tokenizer, **options)


def from_chat(tmp_path, messages, *tokenizer, **options):
    return from_rows(tmp_path, [{"messages": messages}], *tokenizer, **options)


def assert_each_answer_follows_its_generation_prompt(tokenizer, dataset, messages, stop):
    for at in range(1, len(messages), 2):
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        row = next(row for row in dataset if row["input_ids"][: len(prompt)] == prompt)
        labels = row["labels"][len(prompt) - 1 :]
        before_loss = row["input_ids"][len(prompt) :][: next(at for at, id_ in enumerate(labels[1:]) if id_ != -100)]
        assert labels[0] == -100 and "".join(tokenizer.decode(before_loss).split()) in (
            "",
            "</think>",
            "<think></think>",
        )
        answer = learned(tokenizer, {"labels": labels})[0]
        assert messages[at]["content"].strip() in answer
        assert answer.endswith(stop)


@pytest.mark.parametrize("name", STOPS)
def test_real_templates_supervise_each_answer_after_its_prompt_up_to_the_stop_token(name, tmp_path):
    tokenizer = with_template(name)
    data = from_chat(tmp_path, TALK, tokenizer, max_length=None)
    assert_each_answer_follows_its_generation_prompt(tokenizer, data.train, TALK, STOPS[name])
    supervised = [text for row in data.train for text in learned(tokenizer, row)]
    assert len(supervised) == 2
    assert "question" not in "".join(supervised)
    assert data.stop_token_ids == [tokenizer.convert_tokens_to_ids(STOPS[name])]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "gemma3", "mistral", "phi3"])
def test_labels_agree_with_the_masks_of_trls_marked_templates(name, tmp_path):
    tokenizer = with_template(name)
    row = from_chat(tmp_path, TALK, tokenizer).train[0]
    marked = (files("trl") / "chat_templates" / f"{name}_training.jinja").read_text(encoding="utf-8")
    stock = tokenizer.apply_chat_template(TALK, chat_template=marked, return_assistant_tokens_mask=True)
    assert row["input_ids"] == stock["input_ids"]
    labels = [id_ if mask else -100 for id_, mask in zip(stock["input_ids"], stock["assistant_masks"], strict=True)]
    # TRL also trains on what follows the stop token, which no model is ever asked to write.
    theirs = [text.partition(STOPS[name])[0] + STOPS[name] for text in learned(tokenizer, {"labels": labels})]
    assert learned(tokenizer, row) == theirs


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "deepseek_r1_distill_v2"])
def test_reasoning_that_a_template_erases_from_the_history_is_still_trained(name, tmp_path):
    tokenizer = with_template(name)
    inline = from_chat(tmp_path, chat("q", "<think>why1</think>one", "q", "<think>\nwhy2\n</think>\n\ntwo"), tokenizer)
    first, second = (learned(tokenizer, row) for row in inline.train)
    assert [text.removeprefix("<think>\n") for text in first + second] == [
        f"why1\n</think>\n\none{STOPS[name]}",
        f"why2\n</think>\n\ntwo{STOPS[name]}",
    ]
    assert "several sequences" in said(inline)
    messages = chat("q", "one", "q", "two")
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "why1", "why2"
    assert from_chat(tmp_path, messages, tokenizer).train.to_list() == inline.train.to_list()


def test_a_rows_template_options_reach_the_template(tmp_path):
    tokenizer = with_template("qwen3")
    data = from_rows(tmp_path, [{"messages": TALK[:2], "chat_template_kwargs": {"enable_thinking": False}}], tokenizer)
    assert learned(tokenizer, data.train[0]) == ["one<|im_end|>"]


def test_a_system_message_is_kept_where_the_template_has_no_such_role(tmp_path):
    tokenizer = with_template("gemma")
    data = from_chat(tmp_path, [{"role": "system", "content": "Be brief."}, *TALK], tokenizer)
    assert "user\nBe brief.\n\nfirst question<end_of_turn>" in tokenizer.decode(data.train[0]["input_ids"])
    assert "a system role" in said(data)


def test_a_row_that_the_template_refuses_is_named(tmp_path):
    with pytest.raises(InputError, match=r"line 1: the model's chat template fails: .*must alternate"):
        from_chat(tmp_path, chat("hello") + TALK, with_template("mistral"))


def test_a_template_that_ends_no_answer_gets_eos(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    data = from_chat(tmp_path, TALK, tokenizer)
    assert [learned(tokenizer, row) for row in data.train] == [["one</s>"], ["two</s>"]]
    assert_each_answer_follows_its_generation_prompt(tokenizer, data.train, TALK, "</s>")


def test_an_answer_that_quotes_the_stop_token_is_learned_whole_and_reported(tmp_path):
    data = from_chat(tmp_path, chat("q", "a </s> b", "q", "c"))
    assert answers(data.train) == ["a </s> b", "c"]
    assert "special tokens" in said(data)


def test_the_prompt_stays_a_token_prefix_where_the_answer_would_merge_with_it(tmp_path):
    tokenizer, messages = merging_tokenizer(), chat("q", "\none", "q", "\ntwo")
    data = from_chat(tmp_path, messages, tokenizer)
    assert tokenizer.apply_chat_template(messages)["input_ids"] != data.train[0]["input_ids"]
    assert_each_answer_follows_its_generation_prompt(tokenizer, data.train, messages[:2], "</s>")
    assert learned(tokenizer, data.train[0]) == ["\none</s>", "\ntwo</s>"]


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_gains_no_space_between_turns(legacy, tmp_path):
    symbols = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), "▁o", "▁["]
    backend = Tokenizer(models.BPE({s: at for at, s in enumerate(symbols)}, [("▁", "o"), ("▁", "[")]))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = with_template("mistral_v3").chat_template
    assert (
        from_chat(tmp_path, TALK, tokenizer).train[0]["input_ids"] == tokenizer.apply_chat_template(TALK)["input_ids"]
    )


def adding_bos(tokenizer, pattern="<s> $A"):
    ids = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=pattern, special_tokens=ids)
    assert tokenizer.encode("a")[0] == 1
    return tokenizer


@pytest.mark.parametrize("template", ["llama3", None])
@pytest.mark.parametrize(
    "row", [{"messages": TALK}, {"text": "t"}, {"text": "<s>t</s>"}, {"prompt": "<s>p", "completion": "c"}]
)
def test_there_is_one_bos_when_template_and_tokenizer_both_add_it(template, row, tmp_path):
    tokenizer = adding_bos(with_template(template) if template else tiny_tokenizer())
    ids = from_rows(tmp_path, [row], tokenizer).train[0]["input_ids"]
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_tokenizer_that_adds_eos_puts_none_after_the_prompt(tmp_path):
    data = from_rows(tmp_path, [{"prompt": "p", "completion": "c"}], adding_bos(tiny_tokenizer(), "<s> $A </s>"))
    assert tiny_tokenizer().decode(data.train[0]["input_ids"]) == "<s>pc</s>"


def trainer_for(tmp_path, dataset, tokenizer, model=None, **config):
    args = SFTConfig(tmp_path / "out", use_cpu=True, bf16=False, **config)
    return SFTTrainer(model or tiny_model(), args, train_dataset=dataset, processing_class=tokenizer)


@pytest.mark.parametrize(
    "row", [{"prompt": "Q:\n", "completion": "\nA"}, {"prompt": "a", "completion": "b"}, {"text": "t"}]
)
def test_raw_rows_get_trls_tokens_and_no_template(row, tmp_path):
    tokenizer = adding_bos(merging_tokenizer())
    ours = from_rows(tmp_path, [row], tokenizer).train[0]
    stock = trainer_for(tmp_path, Dataset.from_list([row]), tokenizer).train_dataset[0]
    assert ours == {"input_ids": stock["input_ids"], "labels": stock["labels"]}
    assert tokenizer.chat_template is None


def test_the_stop_token_is_supervised_when_pad_equals_eos(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    data = from_rows(tmp_path, [{"messages": chat("q", answer)} for answer in ("a", "a longer answer")], tokenizer)
    batch = trainer_for(tmp_path, data.train, tokenizer).data_collator(data.train.to_list())
    assert (batch["input_ids"][0] == 2).sum() > 1
    assert (batch["labels"] == 2).sum(dim=1).tolist() == [1, 1]
    assert batch["input_ids"].shape[1] < 64


def test_the_saved_model_has_the_training_template_and_stops_on_the_trained_token(tmp_path):
    tokenizer, model = tiny_tokenizer(), tiny_model(eos_token_id=7)
    data = from_chat(tmp_path, TALK, tokenizer)
    assert "has no chat template" in said(data)
    data.configure(model, None)
    trainer_for(tmp_path, data.train, tokenizer, model).save_model(tmp_path / "saved")
    reloaded = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert reloaded.apply_chat_template(TALK)["input_ids"] == data.train[0]["input_ids"]
    assert model.generation_config.from_pretrained(tmp_path / "saved").eos_token_id == [2, 7]


def test_a_flag_trains_on_everything(tmp_path):
    row = from_chat(tmp_path, TALK, completion_only_loss=False).train[0]
    assert row["labels"] == row["input_ids"]


def test_truncation_is_counted_and_rows_without_an_answer_token_are_dropped(tmp_path):
    rows = [{"prompt": "p" * prompt, "completion": "c" * answer} for prompt, answer in ((2, 7), (2, 8), (10, 1))]
    data = from_rows(tmp_path, rows, max_length=10)
    report = data.inspection.to_json()
    assert (report["truncated"], report["dropped"]) == (1, {"no answer token within max_length": 1})
    assert (report["tokens"], report["supervised_tokens"], report["lengths"]["max"]) == (20, 16, 12)
    assert [learned(tiny_tokenizer(), row) for row in data.train] == [["ccccccc</s>"], ["cccccccc"]]
    ends = from_rows(tmp_path, rows, max_length=10, truncation_mode="keep_end").train
    assert tiny_tokenizer().decode(ends[2]["input_ids"]) == "ppppppppc</s>"


def test_truncation_that_masks_every_label_is_an_error_that_names_max_length(tmp_path):
    with pytest.raises(InputError, match=r"max_length is 8, and the shortest prompt alone has 12 .* --max_length 14"):
        from_rows(tmp_path, [{"prompt": "p" * 12, "completion": "c"}], max_length=8)


def test_packing_that_splits_rows_loses_no_token(tmp_path):
    config = dict(max_length=16, packing=True, packing_strategy="bfd_split")
    tokenizer, settings = tiny_tokenizer(), sft_settings(SFTConfig(use_cpu=True, bf16=False, **config))
    data = from_rows(tmp_path, [{"text": "t" * 39}], tokenizer, **settings)
    assert sum(map(len, trainer_for(tmp_path, data.train, tokenizer, **config).train_dataset["input_ids"])) == 40


def test_a_long_conversation_is_rendered_only_as_far_as_it_is_trained(tmp_path, monkeypatch):
    tokenizer, messages = tiny_tokenizer(), chat(*"qa" * 1000)
    whole = from_chat(tmp_path, messages[:120], tokenizer, max_length=None).train[0]
    render, calls = tokenizer.apply_chat_template, []
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k))
    data = from_chat(tmp_path, messages, tokenizer, max_length=1000)
    assert data.train[0] == {column: ids[:1000] for column, ids in whole.items()}
    assert len(calls) < 200
