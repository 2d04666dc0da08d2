"""Things that can happen to a row without costing it its place, each with the sentence that reports it."""

from enum import Enum


class Remark(Enum):
    TRUNCATED = "cut at max_length; an answer that is cut has no stop token. Raise --max_length to keep them whole"
    THINKING_OFF = "an answer has reasoning, which is not trained, since chat_template_kwargs turns thinking off"
    EARLIER_REASONING = (
        "an earlier answer that is not learned has reasoning, which the chat template leaves out of the prompt, as it "
        "does at inference"
    )
    SPECIAL_TOKEN = (
        "a message holds the text of one of the tokenizer's special tokens, and it is trained as that token. "
        "Remove it unless that is meant"
    )
    TOKEN_SPANS_PROMPT_END = (
        "the prompt ends inside a token, usually in a space, so that token is trained as part of the answer. "
        "At inference, end the prompt before it"
    )
    SPLIT = (
        "the chat template shows earlier answers otherwise than the model writes them, so these conversations are "
        "trained as several sequences, each answer after the very prompt that it has at inference"
    )
