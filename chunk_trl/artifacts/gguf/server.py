"""llama-server on one file: on loopback, behind a key of its own, and only for as long as it is needed."""

import http.client
import json
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from chunk_trl.artifacts.gguf.programs import complaint, running

_HOST = "127.0.0.1"
_CONTEXT = 2048
_PATIENCE = 900  # seconds, for a large file on a slow disk
_CERTAIN = 1e4


class ServerFault(Exception):
    """llama.cpp refused the file or a request."""


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Not through urllib, which would hand a request for loopback to the user's proxy."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(http.client.HTTPConnection(_HOST, self.port, timeout=_PATIENCE)) as connection:
                connection.request(method, path, payload, headers)
                response = connection.getresponse()
                answer = json.loads(response.read().decode(errors="replace"))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ServerFault(f"llama-server gave no answer ({error})") from error
        if response.status != 200:
            raise ServerFault(" ".join(str(answer.get("error", {}).get("message")).split())[:300])
        return answer

    def tokenize(self, text: str, *, add_special: bool) -> list[int]:
        return self.ask("/tokenize", {"content": text, "add_special": add_special, "parse_special": True})["tokens"]

    def render(self, messages: list[dict[str, Any]], tools: Any = None, **template_options: Any) -> str:
        request = {"messages": messages, "tools": tools or [], "chat_template_kwargs": template_options}
        return self.ask("/apply-template", request)["prompt"]

    def chat(self, messages: list[dict[str, Any]], tools: Any, limit: int, **template_options: Any) -> dict[str, Any]:
        """The greedy answer of the OpenAI endpoint, as a message."""
        request = {"messages": messages, "tools": tools, "chat_template_kwargs": template_options}
        greedy = {"temperature": 0, "repeat_penalty": 1.0, "max_tokens": limit}
        return self.ask("/v1/chat/completions", request | greedy)["choices"][0]["message"]

    def first_token(
        self, messages: list[dict[str, Any]], count: int, letter: int, **template_options: Any
    ) -> tuple[int, dict[int, float]]:
        """The prompt's length, and the likeliest first tokens of the answer. Unlike `likeliest`, it takes images."""
        request = {"messages": messages, "chat_template_kwargs": template_options, "temperature": 0, "max_tokens": 1}
        answer = self.ask(
            "/v1/chat/completions",
            request | {"logprobs": True, "top_logprobs": count, "logit_bias": [[letter, _CERTAIN]]},
        )
        steps = (answer["choices"][0].get("logprobs") or {}).get("content", [])
        return answer["usage"]["prompt_tokens"], _log_probs(steps)

    def complete(self, prompt: str | list[int], limit: int, **options: Any) -> dict[str, Any]:
        greedy = {"temperature": 0, "repeat_penalty": 1.0, "return_tokens": True}
        return self.ask("/completion", {"prompt": prompt, "n_predict": limit, **greedy, **options})

    def forced(self, prompt: list[int], token: int, times: int = 1) -> dict[str, Any]:
        """What the server answers when the model writes this token."""
        return self.complete(prompt, times, logit_bias=[[token, _CERTAIN]])

    def stops_on(self, prompt: list[int], token: int) -> bool:
        return self.forced(prompt, token, 2)["stop_type"] == "eos"

    def likeliest(self, prompt: list[int], count: int, letter: int) -> dict[int, float]:
        """The next token's log-probabilities, highest first.

        The server reports none if it samples part of a character, so it is made to sample `letter`.
        """
        answer = self.complete(prompt, 1, n_probs=count, logit_bias=[[letter, _CERTAIN]])
        return _log_probs(answer.get("completion_probabilities", []))


def _log_probs(steps: list[dict[str, Any]]) -> dict[int, float]:
    entries = [entry for step in steps[:1] for entry in step["top_logprobs"]]
    if not entries or any(entry["logprob"] is None for entry in entries):
        raise ServerFault("the file's outputs are not numbers")
    return {entry["id"]: entry["logprob"] for entry in entries}


@contextmanager
def serving(
    program: Path, file: Path, tower: Path | None = None, flags: Sequence[str] = (), image_tokens: int = 0
) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as free:
        server = Server(free.getsockname()[1], secrets.token_hex(16))
    command = [program, "--model", file, "--host", _HOST, "--port", server.port, "--ctx-size", _CONTEXT + image_tokens]
    command += ["--threads", torch.get_num_threads(), "--parallel", 1, "--jinja", "--no-warmup"]
    command += ["--mmproj", tower, *flags] if tower else []
    with tempfile.TemporaryFile() as log, running(command, log, {"LLAMA_API_KEY": server.key}) as process:
        deadline = time.monotonic() + _PATIENCE
        while not _ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise ServerFault(complaint(log).replace(f"{file.parent}/", ""))
            time.sleep(0.05)
        yield server


def _ready(server: Server) -> bool:
    with suppress(ServerFault):
        return server.ask("/health").get("status") == "ok"
    return False
