"""A loopback HTTP server with configurable responses."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)  # A value of None omits the header.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requested_paths.append(path)
        response = self.server.responses.get(path, Response(status=404))
        response = response(self.headers) if callable(response) else response
        self.send_response(response.status)
        for key, value in ({"Content-Length": len(response.body)} | response.headers).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(response.body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def run_server():
    """Yield a server whose `responses` maps each path to a `Response` or to a function of the request headers.

    Its `requested_paths` records the requests.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.responses, server.requested_paths, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish_repository(server, name, commit, files):
    """Mock the Hub repository `name`, whose latest `commit` contains `files`, a dict from file names to bytes."""
    info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
    for revision in ("main", commit):
        server.responses[f"/api/models/{name}/revision/{revision}"] = Response(json.dumps(info).encode())
    tree = [{"type": "file", "path": file, "size": len(data), "oid": "0" * 40} for file, data in files.items()]
    server.responses[f"/api/models/{name}/tree/{commit}"] = Response(json.dumps(tree).encode())
    for file, data in files.items():
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        server.responses[f"/{name}/resolve/{commit}/{file}"] = Response(data, headers=headers)
