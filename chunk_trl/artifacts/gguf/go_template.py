"""Write a `ChatForm` in the language of Ollama's templates, which is Go's.

Go's actions are written here between « and », since `{{` is hard to read in an f-string.
"""

import json
import re
from collections import defaultdict

from chunk_trl.artifacts.gguf import chat_form as slots
from chunk_trl.artifacts.gguf.chat_form import ChatForm, Step

_DEEPEST_INDENT = 8
_MAPS = "`map[string]interface {}` `map[string]api.ToolProperty` `template.templateProperties` `template.templateArgs`"
_LISTS = "`[]interface {}` `[]string` `[]api.ToolProperty`"
# The members of Ollama's structs for a tool, in the order that an extended template lists them.
_STRUCTS = {
    "template.templateTool": ("type", "function"),
    "template.templateToolFunction": ("name", "description", "parameters"),
    "template.templateToolFunctionParameters": ("type", "$defs", "items", "properties", "required"),
    "api.ToolProperty": ("type", "anyOf", "description", "enum", "items", "properties", "required"),
}


def go_template(form: ChatForm, bos: str) -> str:
    """`bos` is what the file adds by itself at the start of a prompt."""
    text = _hints(form) + _json_writers(form) + _head(form, bos) + _messages(form)
    return text.replace("«", "{{ ").replace("»", " }}")


def _literal(text: str) -> str:
    """Text that neither Go nor the Modelfile's quotes act on."""
    if not re.search(r'["{\r«»]', text):
        return text
    quoted = json.dumps(text, ensure_ascii=False).replace("«", r"\u00ab").replace("»", r"\u00bb")
    return f"«{quoted}»"


def thinks(form: ChatForm) -> bool:
    """Ollama turns thinking on for every model that can think, so one that was trained with it off must not say so."""
    return form.thinks_by_default and any("<think>" in text for text in form.between.values())


def _hints(form: ChatForm) -> str:
    """Never rendered. Ollama finds the tags of calls and of reasoning by their places beside these two fields."""
    hints = "«if .Thinking»<think>«.Thinking»</think>«end»" if thinks(form) else ""
    if form.has(slots.NAME):
        before_call, before_answer = (form.between[slots.USER, slot, False] for slot in (slots.NAME, slots.ANSWER))
        shared = next((at for at, (a, b) in enumerate(zip(before_call, before_answer, strict=False)) if a != b), None)
        tag = before_call[len(before_answer) if shared is None else shared :].partition("{")[0].split()
        hints += f"«if .ToolCalls»{tag[0] if tag else '{'} «end»"
    return f"«if false»«range .Messages»{hints}«end»«end»" if hints else ""


def _head(form: ChatForm, bos: str) -> str:
    def written(has_system: bool, has_tools: bool) -> str:
        first, *rest = form.heads[has_system, has_tools]
        text, pieces = _literal(first.removeprefix(bos)), iter(rest)
        for slot in pieces:
            if slot == slots.SYSTEM:
                text += "«.System»"
            else:  # The first of two tools, the text between them, and the second.
                separator, _ = _literal(next(pieces)), next(pieces)
                tool = "$tool" if form.wraps_tools else "$tool.Function"
                text += f'«range $at, $tool := .Tools»«if $at»{separator}«end»«template "schema0" {tool}»«end»'
            text += _literal(next(pieces))
        return text

    def by_system(has_tools: bool) -> str:
        return f"«if .System»{written(True, has_tools)}«else»{written(False, has_tools)}«end»"

    return f"«if .Tools»{by_system(True)}«else»{by_system(False)}«end»" if form.has(slots.NAME) else by_system(False)


def _before(slot: str, between: dict[Step, str]) -> str:
    """The text between `$last`, the slot written last, and this one."""

    def chosen(is_recent: bool) -> str:
        by_text = defaultdict(list)
        for (last, after, recent), text in between.items():
            if (after, recent) == (slot, is_recent) and text:
                by_text[text].append(f"`{last}`")
        return "".join(
            f"«if eq $last {' '.join(sorted(lasts))}»{_literal(text)}«end»" for text, lasts in by_text.items()
        )

    earlier, recent = chosen(False), chosen(True)
    if earlier and recent and earlier != recent:
        return f"«if gt $at $asked»{recent}«else»{earlier}«end»"
    return earlier or recent


def _messages(form: ChatForm) -> str:
    def write(slot: str, action: str) -> str:
        return f"{_before(slot, form.between)}«{action}»«$last = `{slot}`»"

    answer = write(slots.ANSWER, "$message.Content")
    if form.has(slots.NAME):
        if form.has(slots.KEY):
            value = write(slots.VALUE, 'template "text" $value')
            arguments = f"«range $key, $value := .Function.Arguments»{write(slots.KEY, '$key')}{value}«end»"
        else:
            arguments = write(slots.ARGUMENTS, 'template "json" .Function.Arguments')
        calls = f"«range $message.ToolCalls»{write(slots.NAME, '.Function.Name')}{arguments}«end»"
        answer = f"«if or $message.Content (not $message.ToolCalls)»{answer}«end»{calls}"
    if shown := {recent for _, slot, recent in form.between if slot == slots.REASONING}:
        condition = "$message.Thinking" if False in shown else "and $message.Thinking (gt $at $asked)"
        answer = f"«if {condition}»{write(slots.REASONING, '$message.Thinking')}«end»{answer}"

    roles = f"«if eq .Role `user`»{write(slots.USER, '.Content')}«else if eq .Role `assistant`»{answer}"
    if form.has(slots.RESULT):
        roles += "«else if eq .Role `tool`»" + write(
            slots.RESULT, "printf `%q` .Content" if form.quotes_results else ".Content"
        )
    end = _before(slots.END, form.between)
    if form.without_thinking:
        end = f"«if and .IsThinkSet (not .Think)»{_before(slots.END, form.without_thinking)}«else»{end}«end»"
    # `$asked` is the place of the user's last message: templates show the turns after it otherwise.
    asked = "«$asked := 0»«range $at, $message := .Messages»«if eq .Role `user`»«$asked = $at»«end»«end»"
    return f"«$last := ``»{asked}«range $at, $message := .Messages»{roles}«end»«end»{end}"


def _json_writers(form: ChatForm) -> str:
    """Go templates that space JSON as Python does, which Ollama's own `json` does not."""
    if not form.has(slots.NAME):
        return ""
    writers = [_json_writer("json", "json", is_schema=False)]
    if form.has(slots.KEY):
        writers.append('«define "text"»«if eq (printf `%T` .) `string`»«.»«else»«template "json" .»«end»«end»')
    if form.tool_indent is None:
        return "".join([*writers, _json_writer("schema0", "schema0", is_schema=True)])
    # A Go template takes one argument, so each depth has its own.
    for depth in range(_DEEPEST_INDENT + 1):
        margins = ("\n" + " " * form.tool_indent * (depth + more) for more in (1, 0))
        writers.append(
            _json_writer(f"schema{depth}", f"schema{min(depth + 1, _DEEPEST_INDENT)}", *margins, is_schema=True)
        )
    return "".join(writers)


def _json_writer(name: str, inner: str, opening: str = "", closing: str = "", *, is_schema: bool) -> str:
    """`inner` writes a value's members. `opening` comes before the first of them, and `closing` after the last."""
    separator = f"«if $any»,{opening or ' '}«else»{opening}«end»«$any = true»"

    def enclosed(brackets: str, members: str) -> str:
        return f"«`{brackets[0]}`»{members}«if $any»{closing}«end»{brackets[1]}"

    def member(key: str, value: str) -> str:
        return f'{separator}«printf `%q` {key}»: «template "{inner}" {value}»'

    def field(key: str) -> str:
        value = "." + key.lstrip("$")[0].upper() + key.lstrip("$")[1:]
        # An empty map is false to Go, but `"properties": {}` was trained so.
        is_given = "ne (json .Properties) `null`" if key == "properties" else value
        return f"«if {is_given}»{member(f'`{key}`', value)}«end»"

    def pairs(condition: str) -> str:
        return f"«range $key, $value := .»«if {condition}»{member('$key', '$value')}«end»«end»"

    items = enclosed("[]", f'«range .»{separator}«template "{inner}" .»«end»')
    cases = {
        "`string`": "«printf `%q` .»",
        _LISTS: items,
        _MAPS: enclosed("{}", pairs("eq $key `type`") + pairs("ne $key `type`") if is_schema else pairs("true")),
    }
    if is_schema:
        cases |= {f"`{struct}`": enclosed("{}", "".join(map(field, keys))) for struct, keys in _STRUCTS.items()}
        cases["`api.PropertyType`"] = f"«if eq (len .) 1»«json .»«else»{items}«end»"
        cases["`*api.ToolPropertiesMap`"] = f'«template "{name}" .ToMap»'
    chain = "«else ".join(f"if eq $type {types}»{text}" for types, text in cases.items())
    return f'«define "{name}"»«$any := false»«$type := printf `%T` .»«{chain}«else»«json .»«end»«end»'
