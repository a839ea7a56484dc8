"""gRPC clients and servers, built from the service descriptors."""

import hmac
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from mx_plugins.errors import ConfigError, MxError
from mx_plugins.protocol import refit_pb2, run_pb2
from mx_plugins.protocol.address import join_address
from mx_plugins.protocol.auth import Token

Code: TypeAlias = grpc.StatusCode
MAX_MESSAGE_BYTES = 100 << 20
"""The most that ModelExpress's own reader accepts."""

_OPTIONS = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
_CLIENT_OPTIONS = [
    *_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # Find a peer soon after it starts, whatever other channels in this process have seen of it.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Give up a connection whose link was cut, or TCP's growing pauses would keep it silent long after the link heals.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
]
_SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.so_reuseport", 0),  # gRPC's default would let two jobs share a port without either noticing.
    ("grpc.http2.max_ping_strikes", 0),
]


class Service(NamedTuple):
    descriptor: ServiceDescriptor
    wire_name: str
    title: str


_REFIT = refit_pb2.DESCRIPTOR.services_by_name
CONTROL = Service(_REFIT["RefitService"], "model_express.refit.RefitService", "the control plane")
MANIFESTS = Service(_REFIT["RefitWorkerService"], "model_express.refit.RefitWorkerService", "the trainer rank")
RUN = Service(run_pb2.DESCRIPTOR.services_by_name["RunService"], "mx_plugins.run.RunService", "the trainer's rank 0")
SLOT = Service(run_pb2.DESCRIPTOR.services_by_name["SlotService"], "mx_plugins.run.SlotService", "the trainer rank")


class RpcError(MxError):
    """A failed call. Raised in a handler, it is what the caller gets."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """A connection to one service. Only the control plane is sent the token."""

    def __init__(self, service: Service, address: str) -> None:
        self.address, self._title = address, service.title
        self._token, self._admitted = Token() if service is CONTROL else None, False
        self._channel = grpc.insecure_channel(f"dns:///{address}", _CLIENT_OPTIONS)
        self._methods = {
            method.name: (
                GetMessageClass(method.input_type),
                self._channel.unary_unary(
                    f"/{service.wire_name}/{method.name}",
                    GetMessageClass(method.input_type).SerializeToString,
                    GetMessageClass(method.output_type).FromString,
                ),
            )
            for method in service.descriptor.methods
        }

    def call(self, method: str, timeout: float, *, wait_for_peer: bool = False, **fields: object) -> Any:
        """Send a request with these fields and return the reply."""
        request, send = self._methods[method]
        message = request(**fields)
        with self._explaining(method, wait_for_peer):
            reply = send(message, timeout=timeout, wait_for_ready=wait_for_peer, metadata=self._metadata())
        self._admitted = True
        return reply

    def start(self, method: str, timeout: float, **fields: object) -> "Call":
        """Send a request, and return without waiting for the reply."""
        request, send = self._methods[method]
        message = request(**fields)
        with self._explaining(method):
            future = send.future(message, timeout=timeout, metadata=self._metadata())
        return Call(future, self._explaining(method))

    def _metadata(self) -> list[tuple[str, str]] | None:
        header = self._token and self._token.header()
        return [("authorization", header)] if header else None

    @contextmanager
    def _explaining(self, method: str, wait_for_peer: bool = False) -> Iterator[None]:
        """Turns gRPC's errors into ours."""
        try:
            yield
            return
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
            self._admitted |= code is Code.NOT_FOUND
        except grpc.FutureCancelledError:
            code, details = Code.CANCELLED, "the call was cancelled"
        except ConfigError:
            raise
        except ValueError as error:  # Another thread has closed the channel.
            code, details = Code.CANCELLED, error
        problem = f"{method} to {self._title} at {self.address} failed with {code.name}: {details}"
        if code is Code.UNAVAILABLE or (wait_for_peer and code is Code.DEADLINE_EXCEEDED):
            problem = f"{self._title} at {self.address} does not answer; is it running? ({method}: {details})"
        elif self._token and code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
            problem += f". {self._token.advice()}"
            if not self._admitted:  # Later, it may only be that the token is being rotated.
                raise ConfigError(problem) from None
        raise RpcError(code, problem) from None

    def close(self) -> None:
        self._channel.close()


class Call:
    """A request that is under way. Any thread may cancel it."""

    def __init__(self, future: grpc.Future, explaining: AbstractContextManager[None]) -> None:
        self._future = future
        self._explaining = explaining

    def result(self) -> Any:
        """Wait for the reply. Call it once."""
        with self._explaining:
            return self._future.result()

    def cancel(self) -> None:
        self._future.cancel()


class _ThreadPerCall(Executor):
    """For long polls. `ThreadPoolExecutor` loses count of its idle threads under load, and grows until its cap."""

    def __init__(self) -> None:
        self._workers: list[Executor] = []
        self._idle: list[Executor] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not self._idle:  # Only gRPC's one polling thread gets here.
            self._workers.append(ThreadPoolExecutor(1, "mx-rpc"))
            self._idle.append(self._workers[-1])
        worker = self._idle.pop()
        future = worker.submit(function, *args, **kwargs)
        future.add_done_callback(lambda _: self._idle.append(worker))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for worker in self._workers:
            worker.shutdown(wait, cancel_futures=cancel_futures)


class Server:
    """Serves objects that have one method per call, taking the request and returning the reply."""

    def __init__(self, host: str, port: int, services: Mapping[Service, object], token: Token | None = None) -> None:
        self._pool = _ThreadPerCall() if RUN in services else ThreadPoolExecutor(8, "mx-rpc")
        self._server = grpc.server(self._pool, options=_SERVER_OPTIONS)
        for service, servicer in services.items():
            handlers = {
                method.name: grpc.unary_unary_rpc_method_handler(
                    _handler(getattr(servicer, method.name), token),
                    GetMessageClass(method.input_type).FromString,
                    GetMessageClass(method.output_type).SerializeToString,
                )
                for method in service.descriptor.methods
            }
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.wire_name, handlers)])
        try:
            # A plain socket says why binding fails, which gRPC only logs.
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
            self.address = join_address(host, self._server.add_insecure_port(join_address(host, port)))
        except (OSError, OverflowError, RuntimeError) as error:
            raise ConfigError(f"cannot listen on {join_address(host, port)}: {error}") from None
        self._server.start()

    def close(self) -> None:
        # A grace period takes a thread, and none can start once the interpreter is exiting.
        self._server.stop(grace=1 if threading.main_thread().is_alive() else None).wait()
        self._pool.shutdown()


def _handler(
    method: Callable[[Any], Message], token: Token | None
) -> Callable[[Message, grpc.ServicerContext], Message]:
    def handle(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            if token:
                sent = dict(context.invocation_metadata()).get("authorization", "")
                if not hmac.compare_digest(sent.encode(), str(token.header()).encode()):
                    raise RpcError(Code.UNAUTHENTICATED, "the bearer token is missing or wrong")
            return method(request)
        except RpcError as error:
            code, details = error.code, str(error)
        return context.abort(code, details)

    return handle
