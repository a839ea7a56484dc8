"""A gRPC server for long polls. One thread serves any number of waiting callers."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import grpc
from google.protobuf.message import Message

from mx_plugins.protocol import sockets
from mx_plugins.protocol.address import join_address
from mx_plugins.protocol.rpc import SERVER_OPTIONS, RpcError, Service, add_service, listen


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since `grpc.aio` has one poller, whose wake-ups several loops would race for."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mx-polls", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_event_loop.cache_clear)


class PollingServer:
    """Serves an object that has one coroutine per call, at a free port of `host`."""

    def __init__(self, host: str, service: Service, servicer: object) -> None:
        self._loop = _event_loop()
        asyncio.run_coroutine_threadsafe(self._start(host, service, servicer), self._loop).result()
        self.address = join_address(host, self._port)

    async def _start(self, host: str, service: Service, servicer: object) -> None:
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        add_service(self._server, service, servicer, _handler)
        self._port = listen(self._server, host, 0)
        await self._server.start()

    async def _stop(self) -> None:
        await self._server.stop(grace=1)
        del self._server  # On this thread, where its finaliser expects to be.

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        sockets.forget_port(self._port)


def _handler(method: Callable[[Any], Awaitable[Message]]) -> Callable[[Message, Any], Awaitable[Message]]:
    async def handle(request: Message, context: grpc.aio.ServicerContext) -> Message:
        try:
            return await method(request)
        except RpcError as error:
            code, details = error.code, str(error)
        return await context.abort(code, details)

    return handle
