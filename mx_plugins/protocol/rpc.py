"""gRPC clients and servers, built from the service descriptors."""

import hmac
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from mx_plugins.errors import ConfigError, MxError
from mx_plugins.protocol import refit_pb2, run_pb2, sockets
from mx_plugins.protocol.address import join_address
from mx_plugins.protocol.auth import Token

Code: TypeAlias = grpc.StatusCode
MAX_MESSAGE_BYTES = 100 << 20
"""The most that ModelExpress's own reader accepts."""
MODELEXPRESS_RELEASE = "0.7.0"
"""The one whose protocol this is. 0.8 has trainer meshes in place of source slots."""
MESH_CALL = "GetTrainerMesh"
"""Only 0.8 has it."""
_MESH_CALLS = (MESH_CALL, "CreateTrainerMesh", "UpdateTrainerMesh", "DeleteTrainerMesh", "ListWeightVersions")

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
SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.so_reuseport", 0),  # gRPC's default would let two jobs share a port without either noticing.
    ("grpc.http2.max_ping_strikes", 0),
]


class Service(NamedTuple):
    """A gRPC service. `title` says who serves it, in messages."""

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
        self._wire_name = service.wire_name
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
        action = partial(send, message, timeout=timeout, wait_for_ready=wait_for_peer, metadata=self._metadata())
        reply = self._explain(method, action, wait_for_peer)
        self._admitted = True
        return reply

    def start(self, method: str, timeout: float, **fields: object) -> "Call":
        """Send a request, and return without waiting for the reply."""
        request, send = self._methods[method]
        message = request(**fields)
        future = self._explain(method, partial(send.future, message, timeout=timeout, metadata=self._metadata()))
        return Call(future, partial(self._explain, method, future.result))

    def has_method(self, method: str, timeout: float) -> bool:
        """Whether the peer understands a call that our descriptors lack. It is sent an empty request."""
        send = self._channel.unary_unary(f"/{self._wire_name}/{method}")
        try:
            self._explain(method, partial(send, b"", timeout=timeout, metadata=self._metadata()))
        except RpcError as error:
            return error.code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND)
        return True

    def _metadata(self) -> list[tuple[str, str]] | None:
        header = self._token and self._token.header()
        return [("authorization", header)] if header else None

    def _explain(self, method: str, action: Callable[[], Any], wait_for_peer: bool = False) -> Any:
        """Turns gRPC's errors into ours."""
        try:
            return action()
        except grpc.RpcError as error:
            # gRPC's own frames refer to it, and that cycle would keep the callers' tensors until the next collection.
            error.__traceback__ = None
            code, details = error.code(), error.details()
            self._admitted |= code is Code.NOT_FOUND
        except grpc.FutureCancelledError:
            code, details = Code.CANCELLED, "the call was cancelled"
        except ValueError as error:  # Another thread has closed the channel.
            code, details = Code.CANCELLED, str(error)
        problem = f"{method} to {self._title} at {self.address} failed with {code.name}: {details}"
        if code is Code.UNAVAILABLE or (wait_for_peer and code is Code.DEADLINE_EXCEEDED):
            problem = f"{self._title} at {self.address} does not answer; is it running? ({method}: {details})"
        elif self._token and code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
            problem += f". {self._token.advice()}"
            if not self._admitted:  # Later, it may only be that the token is being rotated.
                raise ConfigError(problem)
        raise RpcError(code, problem)

    def close(self) -> None:
        self._channel.close()


class Call:
    """A request that is under way. Any thread may cancel it."""

    def __init__(self, future: grpc.Future, result: Callable[[], Any]) -> None:
        self._future = future
        self._result = result

    def result(self) -> Any:
        """Wait for the reply."""
        return self._result()

    def cancel(self) -> None:
        self._future.cancel()

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        self._future.add_done_callback(callback)


class Server:
    """Serves objects that have one method per call, taking the request and returning the reply.

    Calls share a few threads, so none may wait for long. `PollingServer` is for those that do.
    """

    def __init__(self, host: str, port: int, services: Mapping[Service, object], token: Token | None = None) -> None:
        self._pool = ThreadPoolExecutor(8, "mx-rpc")
        self._server = grpc.server(self._pool, options=SERVER_OPTIONS)
        for service, servicer in services.items():
            add_service(self._server, service, servicer, lambda method: _handler(method, token))
        self._port = listen(self._server, host, port)
        self.address = join_address(host, self._port)
        self._server.start()

    def close(self) -> None:
        # A grace period takes a thread, and none can start once the interpreter is exiting.
        self._server.stop(grace=1 if threading.main_thread().is_alive() else None).wait()
        self._pool.shutdown()
        sockets.forget_port(self._port)


def add_service(server: Any, service: Service, servicer: object, as_handler: Callable[[Any], Any]) -> None:
    """Route a service's calls to the methods of `servicer`, each wrapped by `as_handler`."""
    handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(
            as_handler(getattr(servicer, method.name)),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        for method in service.descriptor.methods
    }
    if service is CONTROL:
        handlers |= dict.fromkeys(_MESH_CALLS, grpc.unary_unary_rpc_method_handler(as_handler(_refuse_newer_client)))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.wire_name, handlers)])


def _refuse_newer_client(request: bytes) -> Message:
    advice = f"run: pip install modelexpress=={MODELEXPRESS_RELEASE}"
    raise RpcError(Code.UNIMPLEMENTED, f"mx_plugins does not speak the protocol of ModelExpress 0.8; {advice}")


def listen(server: Any, host: str, port: int) -> int:
    """Returns the port, which is a free one if `port` is 0."""
    try:
        # A plain socket says why binding fails, which gRPC only logs.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        port = server.add_insecure_port(join_address(host, port))
    except (OSError, OverflowError, RuntimeError) as error:
        raise ConfigError(f"cannot listen on {join_address(host, port)}: {error}") from None
    sockets.keep_port_from_children(port)
    return port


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
