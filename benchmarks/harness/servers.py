"""Ollama and llama-server on loopback, and the `openai` client for either."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import openai

from chunk_trl.artifacts.gguf.programs import running
from chunk_trl.artifacts.gguf.server import Server, ServerFault


def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=server.key, http_client=direct)


@dataclass
class Ollama:
    program: str
    server: Server
    variables: dict

    def create(self, name, modelfile):
        """Returns its capabilities. It gets one thread: several spin for minutes where another job holds a core."""
        (alone := modelfile.with_name("OneThread")).write_bytes(modelfile.read_bytes() + b"PARAMETER num_thread 1\n")
        command = [self.program, "create", name, "-f", str(alone)]
        done = subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-500:]
        return self.server.ask("/api/show", {"model": name})["capabilities"]

    def render(self, name, messages, tools=None, **options):
        request = {"model": name, "messages": messages, "tools": tools, "stream": False, "_debug_render_only": True}
        return self.server.ask("/api/chat", request | options)["_debug_info"]["rendered_template"]


def find_ollama():
    """With OLLAMA_PREFIX set, as in CI, what needs Ollama fails where it would otherwise be skipped."""
    prefix = os.environ.get("OLLAMA_PREFIX")
    return f"{prefix}/bin/ollama" if prefix else shutil.which("ollama")


@contextmanager
def ollama_serving(program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1], "unused")
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        variables = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1", "NO_PROXY": "127.0.0.1"}
        variables["OLLAMA_HOST"] = f"127.0.0.1:{server.port}"
        with running([program, "serve"], log, variables) as process:
            while process.poll() is None:
                with suppress(ServerFault):
                    server.ask("/api/version")
                    break
                time.sleep(0.1)
            try:
                yield Ollama(program, server, variables)
            finally:
                process.terminate()  # so that it ends the processes that hold its models
                process.wait()
