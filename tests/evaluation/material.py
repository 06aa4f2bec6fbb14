"""Requests, rows and a mock server for the tests of this folder."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

import numpy as np

from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.protocol.render import render_question
from kev_mlx.protocol.request import Request
from kev_mlx.protocol.response import answer
from tests.support.golden import base_folder, checkpoint_folder

EXAMPLES = Path(__file__).parents[2] / "examples"
LABELLED = EXAMPLES / "labelled.jsonl"
BASE = ["--base", base_folder("qwen2-lora")]
TINY = ["--model", checkpoint_folder("qwen2-lora"), *BASE]
QUESTIONS = {
    "team": {"type": "choice", "criteria": {"billing": None, "shipping": None, "returns": None}},
    "urgent": {"type": "noul"},
    "mood": {"type": "score", "criteria": ["calm", "furious"]},
}


def labelled(state="Late.", team="shipping", urgent=True, mood=1, **meta):
    labels = {"team": team, "urgent": urgent, "mood": mood}
    questions = {name: question | {"label": labels[name]} for name, question in QUESTIONS.items()}
    return {"state": state, "questions": questions, "_meta": meta}


def write_lines(path, objects):
    path.write_text("".join(json.dumps(value) + "\n" for value in objects))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def results(name="out.json"):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def row(probabilities, label, index=0, **fields):
    name, keys = f"r{index:05}", [str(key) for key in range(len(probabilities))]
    fields = {"id": name, "group": name, "question": "q", "type": "choice", "line": index + 1} | fields
    return ScoredQuestion(keys=keys, label=label, probabilities=list(probabilities), **fields)


def binary(*cases, **fields):
    """Rows from (confidence, is right)."""
    return [row([c, 1 - c], int(not right), index, **fields) for index, (c, right) in enumerate(cases)]


def random_rows(count, options=3, seed=0, sharpness=1.0, spread=2.0):
    """Labels are drawn from a distribution that the rows state, at temperature 1, `sharpness` times too sharply."""
    random = np.random.default_rng(seed)
    logits = random.normal(size=(count, options)) * spread
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1).tolist()
    return [
        row([1 / options] * options, label, index, logits=[(z * sharpness).tolist()]).at(1.0)
        for index, (z, label) in enumerate(zip(logits, labels, strict=True))
    ]


def by_chance(state, name, keys):
    """Probabilities that depend on the state and each option's name, but not on the options' order."""
    weights = [Random(f"{state} {name} {key}").random() ** 4 + 1e-6 for key in keys]
    return [weight / sum(weights) for weight in weights]


def respond(body, probabilities=by_chance):
    answers = {}
    for name, question in Request.parse(body).questions.items():
        rendered = render_question(name, question)
        answers[name] = answer(rendered, probabilities(body["state"], name, rendered.keys)).model_dump()
    wire = {"model": "mock", "answers": answers, "usage": {"input_tokens": 1, "output_tokens": 1}}
    return json.loads(json.dumps(wire, sort_keys=True))  # a server may order keys as it likes


class MockServer(ThreadingHTTPServer):
    """On loopback. `interfere(body)` may give a (status, headers, text) to send in place of the answer."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.probabilities, self.interfere, self.card = by_chance, lambda body: None, None
        self.bodies, self.keys = [], set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that stops early hangs up."""

    def server_bind(self):
        """Without the reverse look-up of its own name, which can take seconds on a Mac."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200 if self.server.card else 404, {}, json.dumps({"models": [self.server.card]}))

    def do_POST(self):
        assert self.path == "/v1/systemone"
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self._send(*self.server.interfere(body) or (200, {}, json.dumps(respond(body, self.server.probabilities))))

    def _send(self, status, headers, text):
        self.server.keys.add(self.headers["authorization"])
        self.send_response(status)
        for name, value in (headers | {"content-length": len(text.encode())}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass
