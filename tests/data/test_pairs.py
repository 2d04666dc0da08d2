import pytest
from trl.trainer.dpo_trainer import DataCollatorForPreference

from chunk_trl.data import prepare_dpo
from chunk_trl.errors import InputError
from tests.data.small import chat, merging_tokenizer, prepare, with_template, write_jsonl
from tests.tiny import tiny_tokenizer

YES, NO = chat("q", "yes"), chat("q", "no")
LAYOUTS = [
    ("preference_alpaca", {"instruction": "q", "input": "", "output": "so", "chosen": "yes", "rejected": "no"}),
    (
        "preference_sharegpt",
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ),
    (
        "preference_openai",
        {"input": {"messages": YES[:1]}, "preferred_output": YES[1:], "non_preferred_output": NO[1:]},
    ),
    ("preference", {"prompt": YES[:1], "chosen": YES[1:], "rejected": NO[1:]}),
    ("preference", {"Chosen": YES, "Rejected": NO}),
    ("preference", {"prompt": "q", "chosen": YES, "rejected": NO, "messages": YES}),
    ("preference", {"question": "q", "chosen": "yes", "rejected": "no"}),
]


def pairs(tmp_path, rows, tokenizer=None, **options):
    return prepare(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer, task=prepare_dpo, **options)


@pytest.mark.parametrize(("layout", "row"), LAYOUTS)
def test_the_same_pair_gives_the_same_tokens_in_every_layout(layout, row, tmp_path):
    tokenizer = with_template("smollm2")
    data = pairs(tmp_path, [row], tokenizer)
    assert data.inspection.format == layout
    assert data.train[0] == {
        "prompt_ids": tokenizer.apply_chat_template(YES[:1], add_generation_prompt=True)["input_ids"],
        "chosen_ids": tokenizer.encode("yes<|im_end|>"),
        "rejected_ids": tokenizer.encode("no<|im_end|>"),
    }


@pytest.mark.parametrize(("prompt", "merging"), [("Say ", "a"), ("Say\n", "\nb")])
def test_no_answer_token_is_lost_when_the_prompt_ends_in_white_space(prompt, merging, tmp_path):
    tokenizer = merging_tokenizer()
    row = pairs(tmp_path, [{"prompt": prompt, "chosen": merging, "rejected": "c"}], tokenizer).train[0]
    assert {name: tokenizer.decode(ids) for name, ids in row.items()} == {
        "prompt_ids": "Say",
        "chosen_ids": f"{prompt[-1]}{merging}</s>",
        "rejected_ids": f"{prompt[-1]}c</s>",
    }


def test_two_transcripts_share_their_prompt_up_to_a_whole_word(tmp_path):
    row = pairs(tmp_path, [{"chosen": "H: Hi A: Hello", "rejected": "H: Hi A: Hey"}]).train[0]
    assert [tiny_tokenizer().decode(ids) for ids in row.values()] == ["H: Hi A:", " Hello</s>", " Hey</s>"]


def test_pairs_with_nothing_to_prefer_are_dropped_and_counted(tmp_path):
    texts = [("p", "a", "a"), ("p", "same 1", "same 2"), ("p", "a", ""), ("prompt", "a", "b"), ("p", "a", "longer")]
    data = pairs(tmp_path, [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in texts], max_length=5)
    report = data.inspection.to_json()
    assert report["dropped"] == {
        "equal answers": 1,
        "equal answers within max_length": 1,
        "empty answer": 1,
        "no answer token within max_length": 1,
    }
    assert (report["rows_kept"], report["truncated"]) == (1, 1)
    batch = DataCollatorForPreference(pad_token_id=0)(data.train.to_list())
    assert batch["completion_mask"].sum(dim=1).tolist() == [2, 4]


def test_conversations_that_differ_before_the_answer_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .* differ before the answer"):
        pairs(tmp_path, [{"chosen": YES, "rejected": chat("another", "no")}])


def test_sft_data_is_refused_for_dpo(tmp_path):
    with pytest.raises(InputError, match="DPO needs chosen and rejected"):
        pairs(tmp_path, [{"messages": YES}])
