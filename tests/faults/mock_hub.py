"""As much of Hugging Face's HTTP interface as a download needs, served on loopback from a folder."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, COMMIT = "someone/tiny", "c" * 40


def environment(port, home):
    """Leaves no token, proxy or other address of the user's in force."""
    cleared = {key: None for key in os.environ if key.startswith(("HF_", "HUGGING")) or key.lower().endswith("_proxy")}
    return cleared | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": home,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_HUB_DISABLE_XET": 1,
        "NO_PROXY": "*",
    }


def digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def begin(self, status, size, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": size, **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def answer(self, value):
        self.begin(200, len(body := json.dumps(value).encode()))
        self.wfile.write(body)

    def stall(self):
        self.server.stalled.set()
        self.server.closing.wait()

    def send_file(self, path):
        data, part = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        data = data[int(part[1]) : int(part[2]) + 1] if part else data
        self.begin(206 if part else 200, len(data), {"ETag": f'"{digest(path)}"', "X-Repo-Commit": COMMIT})
        if self.command == "GET" and not part and path.name == self.server.stalls_in:
            self.wfile.write(data[: len(data) // 2])
            self.stall()
        elif self.command == "GET":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        file = hub.folder / path.rsplit("/", 1)[1]
        if hub.hangs_up:
            self.close_connection = True
        elif hub.is_silent:
            self.stall()
        elif hub.refusal:
            self.begin(hub.refusal, 0)
        elif path.startswith(f"/api/models/{NAME}/tree/"):
            files = sorted(hub.folder.iterdir())
            self.answer([{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": digest(f)} for f in files])
        elif path.startswith(f"/api/models/{NAME}"):
            self.answer({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": f.name} for f in hub.folder.iterdir()]})
        elif not path.startswith(f"/{NAME}/resolve/"):
            self.begin(401, 0, {"X-Error-Code": "RepoNotFound"})
        elif hub.is_gated:
            self.begin(401, 0, {"X-Error-Code": "GatedRepo"})
        elif file.exists():
            self.send_file(file)
        else:
            self.begin(404, 0, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    is_gated = is_silent = hangs_up = False
    refusal = None
    """An HTTP status for every request."""
    stalls_in = None
    """The name of a file of which only half is sent."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.stalled, self.closing = folder, threading.Event(), threading.Event()


@contextmanager
def serving(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
