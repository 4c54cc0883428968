"""The parts of vLLM's server that a teacher needs, on loopback, with transformers' model behind them."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from transformers import AutoTokenizer


@contextmanager
def teacher_server(folder, logprobs_of, max_model_len=4096):
    """`logprobs_of(ids)` has one for each id but the first. Statuses put into `failures` are answered first."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    state = SimpleNamespace(failures=[], keys=set())
    lock = threading.Lock()

    def answer(path, body):
        if path == "/v1/models":
            return {"data": [{"id": "wise", "parent": None, "max_model_len": max_model_len}]}
        assert body["model"] == "wise"
        if path == "/detokenize":
            return {"prompt": tokenizer.decode(body["tokens"])}
        assert (path, body["prompt_logprobs"]) == ("/v1/completions", 0)
        pairs = zip(body["prompt"][1:], logprobs_of(body["prompt"]), strict=True)
        return {"choices": [{"prompt_logprobs": [None, *({token: {"logprob": value}} for token, value in pairs)]}]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            with lock:
                state.keys.add(key := self.headers.get("Authorization"))
                status = state.failures.pop() if state.failures else 200
                text = json.dumps(answer(self.path, body) if status == 200 else {"error": f"Not with {key}."})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield state
        finally:
            server.shutdown()
