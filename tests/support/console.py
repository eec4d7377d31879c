"""What the tests of the console and the terminal share."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

KEY, OTHER_KEY = "console-key-0123456789", "other-key-0123456789"
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def proxy(target, prefix):
    """Serves `target` under `prefix`, and nothing else. Gives its URL, and the paths that it has refused."""
    strays = []

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(f"{prefix}/"):
                strays.append(self.path)
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = target + self.path.removeprefix(prefix)
            reply = client.request(self.command, url, headers=dict(self.headers), content=body)
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = relay

        def log_message(self, *message):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with httpx.Client(trust_env=False, timeout=60) as client, Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", strays
        finally:
            server.shutdown()
