"""A small Hub on 127.0.0.1 for the real huggingface_hub client, and the `hub` fixture that confines a test to it."""

import base64
import hashlib
import json
import re
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils import _http

USER, TEAM = "tester", "testers-team"
TOKEN, READ_TOKEN = "made-up-write-token", "made-up-read-token"
_ROLES = {TOKEN: "write", READ_TOKEN: "read"}
_ID = r"([^/]+/[^/]+)"


def is_lfs(path):
    return path.endswith((".safetensors", ".bin", ".png"))


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Refusal(Exception):
    def __init__(self, status, code=None):
        self.status, self.code = status, code


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        sha = blob_id(repr((len(self.commits), {path: len(content) for path, content in files.items()})).encode())
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def resolve(self, revision):
        sha = self.branches.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    @property
    def files(self):
        return self.commits[self.branches["main"]]


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.requests = {}, {}, {}, []
        self.fine_grained = None

    def add_repo(self, repo_id, files=(), private=True):
        """`files` is a folder, or a mapping from path to bytes."""
        if isinstance(files, str | Path):
            files = {path.name: path.read_bytes() for path in Path(files).iterdir() if path.is_file()}
        self.repos[repo_id] = Repo(private)
        self.repos[repo_id].commit(dict(files))
        return self.repos[repo_id]

    def fail(self, route, *faults):
        """Meet the route's next requests with these faults, one each.

        A fault is a status; (status, headers); "drop", which hangs up; "drop after", which first does the work; or a
        function, which is called before the request is served.
        """
        self.faults[route] = list(faults)


class _Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("GET", r"/api/whoami-v2", "whoami"),
        ("POST", r"/api/repos/create", "create"),
        ("POST", r"/api/validate-yaml", "validate"),
        ("GET", rf"/api/models/{_ID}/auth-check/write", "auth_check"),
        ("POST", rf"/api/models/{_ID}/branch/(.+)", "branch"),
        ("POST", rf"/api/models/{_ID}/preupload/(.+)", "preupload"),
        ("POST", rf"/{_ID}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", r"/blobs/(\w+)", "put"),
        ("POST", rf"/api/models/{_ID}/commit/(.+)", "commit"),
        ("GET", rf"/api/models/{_ID}/tree/([^/]+)(?:/(.+))?", "tree"),
        ("GET", rf"/api/models/{_ID}(?:/revision/(.+))?", "info"),
        ("GET", rf"/{_ID}/resolve/([^/]+)/(.+)", "download"),
    )

    def log_message(self, *_):
        pass

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.role = _ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        for method, pattern, route in self.ROUTES:
            if method == self.command.replace("HEAD", "GET") and (m := re.fullmatch(pattern, urlsplit(self.path).path)):
                return self.serve_route(route, [part and unquote(part) for part in m.groups()])
        return self.answer(404, {"error": "no such route"})

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def serve_route(self, route, parts):
        self.server.requests.append(route)
        fault = self.server.faults[route].pop(0) if self.server.faults.get(route) else None
        if callable(fault):
            fault()
        elif isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            return self.answer(status, {"error": "injected"}, headers)
        elif fault == "drop":
            return None
        try:
            result = getattr(self, route)(*parts)
        except Refusal as refusal:
            result = (refusal.status, {"error": "refused"}, {"X-Error-Code": refusal.code} if refusal.code else {})
        if fault != "drop after":
            self.answer(*(result if isinstance(result, tuple) else (200, result)))

    def answer(self, status, content, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def may_write(self, repo_id):
        if self.role is None:
            raise Refusal(401)
        if self.role != "write" or repo_id.partition("/")[0] not in (USER, TEAM):
            raise Refusal(403)

    def repo(self, repo_id, write=False):
        repo = self.server.repos.get(repo_id)
        if repo is None or (repo.private and self.role is None):
            raise Refusal(404 if self.role else 401, "RepoNotFound")
        if write:
            self.may_write(repo_id)
        return repo

    def whoami(self):
        if self.role is None:
            raise Refusal(401)
        token = {"role": self.role, "fineGrained": self.server.fine_grained}
        return {"name": USER, "orgs": [{"name": TEAM, "roleInOrg": "write"}], "auth": {"accessToken": token}}

    def create(self):
        asked = json.loads(self.body)
        repo_id = f"{asked['organization'] or USER}/{asked['name']}"
        self.may_write(repo_id)
        status = 409 if repo_id in self.server.repos else 200
        if status == 200:
            self.server.add_repo(repo_id, {".gitattributes": b"\n"}, private=asked.get("visibility") == "private")
        return status, {"url": f"{self.server.url}/{repo_id}"}

    def validate(self):
        metadata = ModelCard(json.loads(self.body)["content"]).data.to_dict()
        names = [metadata.get("base_model", "none"), *metadata.get("datasets", [])]
        errors = [{"message": f"{n} is no id"} for n in names if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", n)]
        return 400 if errors else 200, {"errors": errors, "warnings": []}

    def auth_check(self, repo_id):
        self.repo(repo_id, write=True)
        return {}

    def branch(self, repo_id, name):
        repo = self.repo(repo_id, write=True)
        repo.branches.setdefault(name, repo.branches["main"])
        return {}

    def preupload(self, repo_id, revision):
        self.repo(repo_id, write=True).resolve(revision)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = [{"path": p, "uploadMode": "lfs" if is_lfs(p) else "regular", "shouldIgnore": False} for p in paths]
        return {"files": modes}

    def batch(self, repo_id):
        self.repo(repo_id, write=True)
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{entry['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400)
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, repo_id, branch):
        repo = self.repo(repo_id, write=True)
        head = repo.resolve(branch)
        files = dict(repo.commits[head])
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise Refusal(412)
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        sha = repo.commit(files, branch)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{repo_id}/commit/{sha}"}

    def info(self, repo_id, revision):
        repo = self.repo(repo_id)
        sha = repo.resolve(revision)
        siblings = [{"rfilename": path} for path in repo.commits[sha]]
        return {"id": repo_id, "sha": sha, "private": repo.private, "tags": [], "siblings": siblings}

    def tree(self, repo_id, revision, folder):
        repo, entries = self.repo(repo_id), []
        for path, content in repo.commits[repo.resolve(revision)].items():
            entry = {"type": "file", "path": path, "size": len(content), "oid": "0" * 40}
            if folder and not path.startswith(f"{folder}/"):
                continue
            if is_lfs(path):
                entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
            else:
                entry["oid"] = blob_id(content)
            entries.append(entry)
        if folder and not entries:
            raise Refusal(404, "EntryNotFound")
        return entries

    def download(self, repo_id, revision, path):
        repo = self.repo(repo_id)
        sha = repo.resolve(revision)
        if (content := repo.commits[sha].get(path)) is None:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        return 200, content, {"X-Repo-Commit": sha, "ETag": f'"{blob_id(content)}"'}


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A fresh loopback Hub, as the endpoint of this process and of its children, with a made-up token.

    The client of this process refuses any other host. The cache and the stored login are temporary ones.
    """
    server = LoopbackHub()
    server.home = home = tmp_path_factory.mktemp("hf_home")
    for name in ("HF_HUB_OFFLINE", "HUGGINGFACE_CO_STAGING", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    paths = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    switches = ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY")
    for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, **paths, **dict.fromkeys(switches, "1")}.items():
        monkeypatch.setenv(name, value)
    # The client read these from the environment when it was imported.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    read_once = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False, **paths}
    for name, value in {**read_once, **dict.fromkeys(switches, True)}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)

    def only_loopback(request):
        if not str(request.url).startswith(f"{server.url}/"):
            pytest.fail(f"a request for {request.url} was about to leave the loopback Hub")

    def confined_client():
        hooks = {"request": [only_loopback, _http.hf_request_event_hook]}
        # The server speaks plain HTTP, so no certificates are loaded: that would cost more than most tests.
        no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return huggingface_hub.utils.httpx.Client(event_hooks=hooks, verify=no_certificates, timeout=60)

    huggingface_hub.set_client_factory(confined_client)
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    yield server
    server.shutdown()
    server.server_close()
    thread.join()
    huggingface_hub.set_client_factory(_http.default_client_factory)
