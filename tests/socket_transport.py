"""A data plane as a user would add one: plain TCP, host memory only."""

import ctypes
import socket
import socketserver
import struct
import threading
import uuid

from mx_plugins import ReadError, Transport

SPAN = struct.Struct("QQ")


class SocketTransport(Transport):
    server = None

    def serve(self, tensors):
        ranges = [(storage.data_ptr(), storage.nbytes()) for storage in (each.untyped_storage() for each in tensors)]

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                while request := self.rfile.read(SPAN.size):
                    address, length = SPAN.unpack(request)
                    if not any(start <= address <= start + size - length for start, size in ranges):
                        return
                    self.wfile.write(ctypes.string_at(address, length))

        self.tensors, self.server = tensors, socketserver.ThreadingTCPServer((self.host, 0), Handler)
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()
        return uuid.uuid4().hex, f"{self.host} {self.server.server_address[1]}".encode()

    def read(self, transfer, waiting):
        for batch in transfer:
            try:
                with socket.create_connection(tuple(batch.peer_metadata.decode().split()), 0.2) as link:
                    for remote, local, length in batch.spans.tolist():
                        link.sendall(SPAN.pack(remote, length))
                        receive(link, memoryview((ctypes.c_char * length).from_address(local)), batch.peer, waiting)
            except OSError as error:
                raise ReadError(batch.peer, str(error)) from None

    def close(self):
        if self.server:
            self.server.shutdown()
            self.server.server_close()


def receive(link, target, peer, waiting):
    while len(target):
        try:
            if not (count := link.recv_into(target)):
                raise ConnectionError("the peer hung up")
            target = target[count:]
        except TimeoutError:
            waiting(peer)


class Unplugged(SocketTransport):
    @classmethod
    def unavailable(cls):
        return "the cable is out"
