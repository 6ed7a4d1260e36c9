"""A loopback mock of the Hugging Face Hub, with accounts, repositories, commits and LFS files."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_made_up"
ACCOUNT = {"name": "Ada", "orgs": [{"name": "lab"}]}


@dataclass
class Repository:
    name: str
    private: bool = True
    commits: dict = field(default_factory=dict)  # hash -> files, oldest first

    def add_commit(self, files):
        self.head = hashlib.sha1(f"{self.name} {len(self.commits)}".encode()).hexdigest()
        self.commits[self.head] = self.files = files


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_logged_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if any(re.search(pattern, path) for pattern in hub.failing_patterns):
            return self.send_reply({}, 418)  # A status that the client does not retry.
        for pattern, (status, error_body) in hub.error_responses.items():
            if re.search(pattern, path):
                return self.send_reply(error_body, status) if status else None  # A status of None drops the connection.
        if path == "/api/whoami-v2":
            return self.send_reply(ACCOUNT, 200 if self.is_logged_in else 401)
        if path == "/api/validate-yaml":
            return self.send_reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            hub.add_repository(name, private=request.get("visibility") == "private" or request.get("private", False))
            return self.send_reply({"url": f"{hub.url}/{name}"})
        if path.startswith("/large/"):
            hub.lfs_objects[path.removeprefix("/large/")] = body
            return self.send_reply({})
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/(.*))?", path).groups()
        repository = hub.repositories.get(name.lower())
        if not repository or (repository.private and not self.is_logged_in):
            return self.send_reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, f"handle_{action or 'revision'}")(repository, rest or "main", body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def handle_revision(self, repository, revision, _):
        sha = repository.head if revision == "main" else revision
        if sha not in repository.commits:
            return self.send_reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": file} for file in repository.commits[sha]]
        return self.send_reply({"id": repository.name, "sha": sha, "private": repository.private, "siblings": siblings})

    def handle_resolve(self, repository, rest, _):
        sha, file = rest.split("/", 1)
        data = repository.commits[sha][file]
        self.send_reply(data, headers={"X-Repo-Commit": sha, "ETag": hashlib.sha256(data).hexdigest()})

    def handle_tree(self, repository, sha, _):
        self.send_reply(
            [{"type": "file", "path": f, "size": len(x), "oid": "0" * 40} for f, x in repository.commits[sha].items()]
        )

    def handle_preupload(self, _repository, _revision, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.send_reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def handle_info(self, _repository, _rest, body):
        """Handle Git LFS's batch request."""
        url, objects = self.server.url, json.loads(body)["objects"]
        self.send_reply(
            {"objects": [o | {"actions": {"upload": {"href": f"{url}/large/{o['oid']}"}}} for o in objects]}
        )

    def handle_commit(self, repository, _revision, body):
        files = dict(repository.files)
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.lfs_objects[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        repository.add_commit(files)
        self.send_reply(
            {"commitOid": repository.head, "commitUrl": f"{self.server.url}/{repository.name}/commit/{repository.head}"}
        )

    def send_reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": str(len(data)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """A mock Hub that records its `requests`, and fails those that match one of `failing_patterns`.

    `error_responses` maps a path pattern to the status and body of its response.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.lfs_objects, self.requests, self.failing_patterns, self.error_responses = (
            {},
            {},
            [],
            [],
            {},
        )

    def add_repository(self, name, files=None, private=True):
        repository = self.repositories[name.lower()] = Repository(name, private)
        repository.add_commit({".gitattributes": b""} | (files or {}))
        return repository


@contextmanager
def run_mock_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
