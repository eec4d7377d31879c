"""A hub on loopback, which can be made to fail."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

OLD = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "/owner/" not in path:  # the library's own telemetry
            self.send_error(404)
            return
        hub.requests.append(path)
        if "/resolve/" in path:
            name = unquote(path.partition("/resolve/")[2].partition("/")[2])
            kind, body = name, hub.files[name]
        elif "/tree/" in path:  # like a mirror that has no listing of this commit
            self.send_error(404)
            return
        else:
            info = {"id": "owner/model", "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            kind, body = "info", json.dumps(info).encode()
        with suppress(ConnectionError):
            self.reply(hub.faults.get(kind) or hub.faults.get("all"), body)

    do_HEAD = do_GET

    def reply(self, fault, body):
        if fault == "silent":
            self.server.closed.wait()
            return
        self.send_response(429 if fault == "busy" else 200)
        self.send_header("Retry-After", "3600")
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(10**6 if fault == "endless" else len(body)))
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault == "endless":
            while not self.server.closed.wait(0.1):
                self.wfile.write(b" ")
        elif fault == "stalls":
            self.server.closed.wait()
        elif fault == "slow":
            for byte in body:
                self.wfile.write(bytes([byte]))
                time.sleep(0.1)
        else:
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commit, server.files = OLD, {"config.json": b"{}", "model.safetensors": b"old"}
        server.faults, server.requests, server.closed = {}, [], threading.Event()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "1000000",  # neither may hold up a model that is cached
            "HF_HUB_DOWNLOAD_TIMEOUT": "1000000",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.closed.set()
        server.shutdown()
