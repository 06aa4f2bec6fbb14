"""A Hugging Face Hub on loopback, which serves folders as repositories and can be told to misbehave."""

import json
import math
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.convert.support import run
from tests.support.golden import MANIFEST

BASE, BASE_COMMIT = MANIFEST["qwen35-lora"]["base"], MANIFEST["qwen35-lora"]["base_revision"]


@dataclass
class Fault:
    pattern: str  # searched for in "METHOD path"
    status: int
    times: float
    headers: dict


class Hub(ThreadingHTTPServer):
    def __init__(self, downloads):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.downloads = f"http://127.0.0.1:{self.server_port}", downloads
        self.repos = {}  # id -> (folder, commit)
        self.requests, self.resumed, self.faults, self.cuts, self._digests = [], [], [], {}, {}
        self.hanging, self.lists_sizes = False, True
        self.halfway, self.closing = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def refuse(self, pattern, status, times=math.inf, headers=None):
        self.faults.append(Fault(pattern, status, times, headers or {}))

    def cut_off(self, name, *, hold):
        """Send only half of this file, once. Then set `halfway`, and hold the connection or drop it."""
        self.cuts[name] = hold

    def variables(self):
        """What a client needs to use this Hub and nothing else, whatever the environment says."""
        blank = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING")) and "TIMEOUT" not in name}
        folders = {"HF_HOME": str(self.downloads), "HF_HUB_CACHE": str(self.downloads / "hub")}
        quiet = {"no_proxy": "*", "NO_PROXY": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return blank | folders | quiet | {"HF_ENDPOINT": self.url}

    def run(self, *arguments, setup="", **variables):
        return run(*arguments, setup=setup, env=os.environ | self.variables() | variables)

    def fetched(self):
        return {line.rpartition("/")[2] for line in self.requests if line.startswith("GET") and "/resolve/" in line}

    def digest(self, path):
        key = path, path.stat().st_ctime_ns
        if key not in self._digests:
            with path.open("rb") as file:
                self._digests[key] = file_digest(file, "sha256").hexdigest()
        return self._digests[key]

    def describe(self, path):
        entry, size = {"rfilename": path.name}, path.stat().st_size
        if self.lists_sizes and path.suffix in (".safetensors", ".pt"):
            entry["lfs"] = {"size": size, "sha256": self.digest(path), "pointerSize": 135}
        return entry | {"size": size} if self.lists_sizes else entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(line := f"{self.command} {path}")
        if hub.hanging:
            hub.closing.wait()
            return None
        for fault in hub.faults:
            if fault.times and re.search(fault.pattern, line):
                fault.times -= 1
                return self.answer(fault.status, {}, fault.headers)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not match or match[1] not in hub.repos:
            return self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        folder, commit = hub.repos[match[1]]
        if match[2] not in (None, "main", commit):
            return self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if not listing:
            return self.send_file(folder / match[3], commit)
        files = list(map(hub.describe, folder.iterdir()))
        info = {"id": match[1], "sha": commit, "lastModified": "2026-03-04T05:06:07.000Z", "siblings": files}
        return self.answer(200, info, {})

    do_HEAD = do_GET

    def send_file(self, path, commit):
        hub, size = self.server, path.stat().st_size
        headers, start = {"X-Repo-Commit": commit, "ETag": f'"{hub.digest(path)}"'}, 0
        if wanted := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            start = int(wanted[1])
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
            hub.resumed.append(path.name)
        self.begin(206 if wanted else 200, size - start, headers)
        if self.command == "HEAD":
            return
        hold = hub.cuts.pop(path.name, None)
        with path.open("rb") as file, suppress(ConnectionError):
            self.connection.sendfile(file, start, None if hold is None else size // 2)
        if hold:
            hub.halfway.set()
            hub.closing.wait()

    def answer(self, status, value, headers):
        body = json.dumps(value).encode()
        self.begin(status, len(body), headers)
        self.wfile.write(body if self.command == "GET" else b"")

    def begin(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
