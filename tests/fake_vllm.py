"""A stand-in for vLLM 0.36's update routes and ModelExpress 0.7.0's reader. Its workers really lease and pull."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from mx_plugins import Subscriber
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import CONTROL, Client, RpcError
from mx_plugins.serving.roll_call import PREFIX


class Reader:
    """Like ModelExpress's, it registers on a timer, and never because a lease was refused."""

    def __init__(self, model_name, server_url, registration_ttl_seconds=90, **_):
        self.subscriber = Subscriber(model_name, server_url, timeout=10)
        self.plane = Client(CONTROL, server_url)
        self.identity = pb.Worker(worker_id=uuid.uuid4().hex, role=pb.GENERATOR, model_name=model_name)
        self.ttl = registration_ttl_seconds
        self.connected = True
        self.closed = threading.Event()
        self.register()
        threading.Thread(target=self.renew, daemon=True).start()

    def register(self):
        self.plane.call("RegisterWorker", 10, worker=self.identity, ttl_seconds=self.ttl)

    def renew(self):
        while not self.closed.wait(self.ttl / 3):
            try:
                self.register()
            except RpcError:
                continue

    def read(self, version_id):
        assert self.connected, f"failed to resolve revision {version_id!r}: failed to connect to all addresses"
        version = self.plane.call("GetWeightVersion", 10, uid=version_id).version
        assert version.state == pb.READY, f"revision {version_id!r} is not READY"
        ours = {"version_id": version_id, "worker_id": self.identity.worker_id}
        lease = self.plane.call("RegisterVersionLease", 10, ttl_seconds=60, **ours).lease
        try:
            for shard in self.plane.call("ListWeightVersionShards", 10, version_id=version_id).shards:
                try:
                    manifest.download(shard, 10)
                except RpcError:
                    raise RuntimeError(f"no usable refit source for weight version {version_id!r}") from None
            return self.subscriber.pull(version_id=version_id).tensors["w"].view(-1)[0].item()
        finally:
            self.plane.call("DeleteVersionLease", 10, lease_id=lease.lease_id, **ours)

    def close(self):
        self.closed.set()
        self.subscriber.close()
        self.plane.close()


class Worker:
    def __init__(self):
        self.reader = None
        self.active = False
        self.shut_down = False
        self.value = -1.0
        self.broken = False
        """Its installs fail halfway."""
        self.refusal = None
        """What it raises for any version."""

    def init_weight_transfer_engine(self, init_info):
        self.reader = self.reader or Reader(**init_info)

    def shutdown_weight_transfer_engine(self):
        assert not self.active, "Cannot release a trainer connection during a weight update"
        self.shut_down = True

    def start_weight_update(self):
        assert not self.active, "start_weight_update called while a weight update is already active"
        self.active = True

    def update_weights(self, update_info):
        assert self.active, "start_weight_update must be called before update_weights"
        self.active = False
        if self.reader and not self.shut_down:
            assert not self.refusal, self.refusal
            value = self.reader.read(update_info["version_id"])
            assert not self.broken, "the read failed"
            self.value = value
        self.active = True

    def finish_weight_update(self, weight_version=None):
        assert self.active, "finish_weight_update called without a matching start_weight_update"
        self.active = False


class FakeVllm:
    """`before[route]` runs first, and `between` between two workers' updates. A roll call counts as its own route.

    Args:
        workers: How many.
        checkpoint: The folder that it was started from.
        outline: What `get_model_inspection` returns.
        release: vLLM's.
        config: Changes to what `/server_info` shows.
    """

    def __init__(self, workers=1, checkpoint="/nowhere", outline="Model()", release="0.36.0", **config):
        self.size = workers
        self.before = {}
        self.between = lambda: None
        self.calls = []
        self.workers = []
        self.config = {
            "weight_transfer_config": {"backend": "modelexpress"},
            "device_config": {"device": "cpu"},
            "model_config": {"dtype": "torch.float32", "quantization": None, "model": str(checkpoint)},
        } | config
        self.constants = {
            "server_info": {"vllm_config": self.config},
            "v1/models": {"data": [{"root": str(checkpoint)}]},
            "collective_rpc": {"results": [outline] * workers},
            "get_world_size": {"world_size": workers},
            "version": {"version": release},
        }
        self.served_mixed = False
        self.asleep = False
        self.lock = threading.Lock()
        self.restart()
        fake = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                url = urlsplit(self.path)
                body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
                try:
                    reply = fake.handle(url.path[1:], parse_qs(url.query), body)
                    self.send_response(200)
                except Exception as error:
                    reply = {"error": {"message": str(error)}}
                    self.send_response(500)
                self.end_headers()
                self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def values(self):
        return [worker.value for worker in self.workers]

    def restart(self):
        self.close_workers()
        self.workers = [Worker() for _ in range(self.size)]
        self.paused = False
        self.shutdowns = 0
        self.version = "default"

    def close_workers(self):
        for worker in self.workers:
            if worker.reader:
                worker.reader.close()

    def close(self):
        self.http.shutdown()
        self.http.server_close()
        self.close_workers()

    def handle(self, route, query, body):
        is_roll_call = route == "update_weights" and body["update_info"]["version_id"].startswith(PREFIX)
        name = "roll_call" if is_roll_call else route
        self.calls.append(name)
        self.before.get(name, lambda: None)()
        if route in self.constants:
            return self.constants[route]
        if route == "metrics":
            count = "vllm:rl_weight_update_operation_duration_seconds_count"
            return f'{count}{{operation="shutdown"}} {self.shutdowns}.0\n' if self.shutdowns else ""
        if route == "pause":
            assert query["clear_cache"] == ["true"]
            self.paused = True
            self.pause_query = query
        elif route == "resume":
            self.paused = False
            self.served_mixed |= len(set(self.values)) > 1
        elif route == "update_weight_version":
            self.version = body["new_version"]
        elif hasattr(Worker, route):
            assert self.config["weight_transfer_config"], "Weight transfer not configured."
            assert self.paused or name != "update_weights", "updated while serving"
            self.shutdowns += route == "shutdown_weight_transfer_engine"
            with self.lock:
                self.on_workers(route, body, self.between if name == "update_weights" else lambda: None)
            self.version = body.get("weight_version") or self.version
        return {"weight_version": self.version, "is_paused": self.paused, "is_sleeping": self.asleep}

    def on_workers(self, route, body, between):
        """Like vLLM's executor, this runs the call on every worker and reports the first failure."""
        failures = []
        for worker in self.workers:
            if worker is not self.workers[0]:
                between()
            try:
                getattr(worker, route)(**body)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]
