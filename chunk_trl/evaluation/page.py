"""eval.html: one file with no script and nothing to fetch, in which the worst regressions come first."""

from collections.abc import Iterator
from html import escape
from typing import Any

from chunk_trl.artifacts import figures
from chunk_trl.evaluation.compare import Comparison

MOST_ROWS = 1000
_PROMPT_SHOWN = 600
_BY_WEIGHT = ("prefers_chosen", "tool_arguments_match", "final_answer_match", "exact_match", "token_f1")
_CALL_FAULTS = {
    "tool_call_valid": "no valid call",
    "tool_name_match": "wrong function",
    "tool_arguments_match": "wrong arguments",
}
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --line: #8884; --worse: #d1453b; --better: #23924d }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1, p, li, h3 { overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h3 { font-size: 1rem; margin: 0 } h4 { margin: .6rem 0 .2rem }
small, summary { font-weight: normal; opacity: .75 }
.figures { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .9rem; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
tr > :first-child, tr > :last-child { text-align: left }
tr.worse > :last-child, .worse h3 b { color: var(--worse); font-weight: bold }
tr.better > :last-child, .better h3 b { color: var(--better); font-weight: bold }
article { border: 1px solid var(--line); border-radius: 6px; padding: .8rem 1rem; margin: 1rem 0 }
.answers { display: grid; grid-template-columns: repeat(auto-fit, minmax(16rem, 1fr)); gap: 0 1rem }
pre { font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: plaintext; margin: 0;
      padding: .5rem; background: #8881; border-radius: 4px; max-height: 22rem; overflow-y: auto }
</style>"""


def change(row: dict[str, Any]) -> tuple[float, ...]:
    """How much better the tuned model did: by preference, then calls, final answer, exact match, token F1 and loss."""
    tuned, base = row["tuned"], row["base"]
    gains = (tuned.get(name, 0) - base.get(name, 0) for name in _BY_WEIGHT)
    return (*gains, _loss(base) - _loss(tuned))


def _loss(scores: dict[str, Any]) -> float:
    return scores["loss"] if "loss" in scores else scores["loss_per_byte"]


def write_page(comparison: Comparison, tuned: str, base: str) -> str:
    rows = sorted(comparison.rows, key=change)
    verdicts = [_verdict(row) for row in rows]
    counts = ", ".join(f"{verdicts.count(word):,} {word}" for word in ("worse", "unchanged", "better"))
    more = f" The first {MOST_ROWS:,} are shown; answers.jsonl has all." if len(rows) > MOST_ROWS else ""
    table = [
        f'<tr class="{line[-1].split()[0]}">{_cells("td", line)}</tr>' for line in figures.table(comparison.figures)
    ]
    return "\n".join(
        [
            _HEAD,
            f"<title>{escape(tuned)} beside its base</title>",
            f"<h1>{escape(tuned)} <small>beside</small> {escape(base)}</h1>",
            f"<p>{escape(figures.method(comparison.figures))}</p>",
            f'<div class="figures"><table><tr>{_cells("th", figures.HEADER)}</tr>{"".join(table)}</table></div>',
            f"<ul>{_cells('li', comparison.notes)}</ul>",
            f"<h2>Rows, the worst regressions first</h2><p>{counts}.{more}</p>",
            *map(_article, rows[:MOST_ROWS]),
            "</html>\n",
        ]
    )


def _cells(tag: str, texts: Any) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _pre(text: str) -> str:
    return f"<pre>\n{escape(text)}</pre>"  # A browser drops the first newline, and must not drop the text's own.


def _verdict(row: dict[str, Any]) -> str:
    gain = next((gain for gain in change(row) if gain), 0)
    return "better" if gain > 0 else "worse" if gain < 0 else "unchanged"


def _article(row: dict[str, Any]) -> str:
    verdict = _verdict(row)
    title = f'<article class="{verdict}"><h3><b>{verdict}</b> <small>{escape(row["place"])}</small></h3>'
    return title + "".join(_turn(row, turn) for turn in row.get("turns", [row])) + "</article>"


def _turn(row: dict[str, Any], turn: dict[str, Any]) -> str:
    prompt, parts = turn["prompt"], []
    if len(prompt) > _PROMPT_SHOWN:
        parts.append(f"<h4>Prompt</h4><details><summary>Its start</summary>{_pre(prompt[:-_PROMPT_SHOWN])}</details>")
        parts.append(_pre(prompt[-_PROMPT_SHOWN:]))
    elif prompt:
        parts.append(f"<h4>Prompt</h4>{_pre(prompt)}")
    parts.append(
        f'<div class="answers"><div><h4>{"Reference" if prompt else "Text"}</h4>{_pre(turn["reference"])}</div>'
    )
    for side in ("tuned", "base"):
        facts = [f"loss {_loss(row[side]):.2f}{' a byte' * ('loss_per_byte' in row[side])}", *_facts(turn[side])]
        answer = _pre(turn[side]["answer"]) if "answer" in turn[side] else ""
        parts.append(f"<div><h4>{side.capitalize()} <small>{', '.join(facts)}</small></h4>{answer}</div>")
    return "".join(parts) + "</div>"


def _facts(scores: dict[str, Any]) -> Iterator[str]:
    if "tool_call_valid" in scores:
        yield next((fault for name, fault in _CALL_FAULTS.items() if not scores[name]), "right call")
    elif "answer" in scores:
        yield "exact" if scores["exact_match"] else f"F1 {scores['token_f1']:.0%}"
    if "final_answer_match" in scores:
        yield f"{'right' if scores['final_answer_match'] else 'wrong'} final answer"
    if not scores.get("stopped", True):
        yield "did not stop"
    if "prefers_chosen" in scores:
        yield f"prefers the {'chosen' if scores['prefers_chosen'] else 'rejected'}"
