"""A stand-in for vLLM 0.33's weight-update routes, with its quirks. Its workers really lease and pull."""

import argparse
import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from mx_plugins import Subscriber


class Worker:
    watched = "w"

    def __init__(self):
        self.reader, self.active, self.shut_down, self.value = None, False, False, -1.0
        self.replies, self.broken = deque(), False

    def init_weight_transfer_engine(self, init_info):
        self.reader = self.reader or Subscriber(init_info["model_name"], init_info["server_url"], timeout=10)

    def start_weight_update(self):
        assert not self.active, "an update is already active"
        self.active = True

    def update_weights(self, update_info):
        assert self.active, "no update is active"
        self.active = False
        assert not self.broken, "the read failed"
        if self.reader and not self.shut_down:
            self.value = self.reader.pull(version_id=update_info["version_id"]).tensors[self.watched].view(-1)[0].item()
        self.active = True

    def finish_weight_update(self, weight_version=None):
        assert self.active, "no update is active"
        self.active = False

    def weight_checker(self, action):
        return self.value


class FakeVllm:
    """`before[route]` runs first, and `between` between two workers' updates."""

    def __init__(self, workers=1, address=("127.0.0.1", 0), **config):
        self.size, self.before, self.between, self.calls, self.workers = workers, {}, lambda: None, [], []
        self.config = {
            "weight_transfer_config": {"backend": "modelexpress"},
            "device_config": {"device": "cpu"},
            "model_config": {"dtype": "torch.float32", "quantization": None},
        } | config
        self.served_mixed, self.lock = False, threading.Lock()
        self.restart()
        fake = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
                try:
                    status, reply = 200, fake.handle(url.path[1:], parse_qs(url.query), json.loads(body or "{}"))
                except Exception as error:
                    status, reply = 500, {"error": str(error)}
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self.http = ThreadingHTTPServer(address, Handler)
        self.http.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def values(self):
        return [worker.value for worker in self.workers]

    def restart(self):
        self.close_workers()
        self.workers, self.paused, self.version = [Worker() for _ in range(self.size)], False, "default"

    def close_workers(self):
        for worker in self.workers:
            if worker.reader:
                worker.reader.close()

    def close(self):
        self.http.shutdown()
        self.http.server_close()
        self.close_workers()

    def handle(self, route, query, body):
        self.calls.append(route)
        self.before.get(route, lambda: None)()
        if route in ("pause", "resume"):
            assert route == "resume" or query["clear_cache"] == ["true"]
            self.paused, self.pause_query = route == "pause", query or self.pause_query
            self.served_mixed |= not self.paused and len(set(self.values)) > 1
        elif hasattr(Worker, route):
            assert self.paused or route != "update_weights", "updated while serving"
            with self.lock:
                results = self.on_workers(route, body)
            self.version = body.get("weight_version") or self.version
            return {"checksums": results}
        self.version = body.get("new_version", self.version)
        return {
            "vllm_config": self.config,
            "weight_version": self.version,
            "is_paused": self.paused,
            "world_size": self.size,
        }

    def on_workers(self, route, body):
        """Like vLLM's executor, this stops reading replies at the first failure, and leaves the others queued."""
        for worker in self.workers:
            if route == "update_weights" and worker is not self.workers[0]:
                self.between()
            try:
                worker.replies.append(getattr(worker, route)(**body))
            except Exception as error:
                worker.replies.append(error)
        results = []
        for worker in self.workers:
            results.append(worker.replies.popleft())
            if isinstance(results[-1], Exception):
                raise results[-1]
        return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option in ("--host", "--port", "--weight-transfer-config"):
        parser.add_argument(option)
    args, Worker.watched = parser.parse_known_args()[0], "model.norm.weight"
    model = {"dtype": "torch.bfloat16", "quantization": None}
    FakeVllm(
        1,
        (args.host, int(args.port)),
        model_config=model,
        weight_transfer_config=json.loads(args.weight_transfer_config),
    )
    threading.Event().wait()
