"""Things that can happen to a row without costing it its place, each with the sentence that reports it."""

from enum import Enum


class Remark(Enum):
    TRUNCATED = "cut at max_length; an answer that is cut has no stop token. Raise --max_length to keep them whole"
    CALLS_AS_TEXT = (
        "the chat template cannot express tool calls, so they are trained as text: <tool_call>JSON</tool_call> from "
        "the assistant, <tool_response>…</tool_response> from the user. Use the same form at inference, or give a "
        "template with tools in --chat_template_path"
    )
    TOOLS_AS_TEXT = (
        "the chat template cannot list tools, so they are written into the system message, one JSON object a line "
        "between <tools> and </tools>. Do the same at inference: the template ignores `tools=`"
    )
    SYSTEM_AS_TEXT = "the chat template has no system role, so the system message opens the user's message"
    LEFT_OUT = (
        "the chat template leaves out part of an answer (its reasoning, or the text beside a tool call), and that "
        "part is not trained on. Turn thinking on with --chat_template_kwargs, or give another template in "
        "--chat_template_path"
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
