"""As much of Hugging Face's HTTP interface as a download needs, served on loopback from a folder."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, COMMIT, OLDER_COMMIT = "someone/tiny", "c" * 40, "d" * 40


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

    def send_file(self, path, commit):
        data, part = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        data = data[int(part[1]) : int(part[2]) + 1] if part else data
        self.begin(206 if part else 200, len(data), {"ETag": f'"{digest(path)}"', "X-Repo-Commit": commit})
        if self.command == "GET" and not part and path.name == self.server.stalls_in:
            self.wfile.write(data[: len(data) // 2])
            self.stall()
        elif self.command == "GET":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        *_, revision, name = path.split("/")
        commit = {"main": COMMIT, "older": OLDER_COMMIT}.get(revision, revision)
        folder = {COMMIT: hub.folder, OLDER_COMMIT: hub.older_folder}.get(commit)
        if hub.hangs_up:
            self.close_connection = True
        elif hub.is_silent:
            self.stall()
        elif hub.refusal:
            self.begin(hub.refusal, 0)
        elif name == hub.fails_on:
            self.begin(403, 0)
        elif hub.is_mirror and not (folder and (folder / name).exists()):
            self.begin(404, 0)
        elif path.startswith(f"/api/models/{NAME}"):
            self.answer({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": f.name} for f in hub.folder.iterdir()]})
        elif not path.startswith(f"/{NAME}/resolve/"):
            self.begin(401, 0, {"X-Error-Code": "RepoNotFound"})
        elif hub.is_gated:
            self.begin(401, 0, {"X-Error-Code": "GatedRepo"})
        elif not folder:
            self.begin(404, 0, {"X-Error-Code": "RevisionNotFound"})
        elif (folder / name).exists():
            self.send_file(folder / name, commit)
        else:
            self.begin(404, 0, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    is_gated = is_silent = hangs_up = False
    is_mirror = False
    """It then serves files alone, and answers all else with a bare 404."""
    older_folder = None
    """The files of the revision `older`."""
    fails_on = None
    """The name of a file that is forbidden."""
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
