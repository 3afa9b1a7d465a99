"""A proxy on 127.0.0.1 in front of PostgreSQL, which can lose or delay the answer to a commit."""

import socket
from contextlib import suppress
from threading import Thread

# What the server sends once a statement is committed and it is ready for the next.
READY = b"Z\0\0\0\x05I"


class LossyProxy:
    """It calls `on_answer(request)` before it passes an answer on, and hangs up if told to."""

    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.on_answer = lambda request: False
        Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            request = bytearray()
            Thread(target=_forward, args=(client, server, request), daemon=True).start()
            try:
                while answer := server.recv(1 << 16):
                    if answer.endswith(READY):
                        asked, request[:] = bytes(request), b""
                        if self.on_answer(asked):
                            break
                    client.sendall(answer)
            finally:
                client.shutdown(socket.SHUT_RDWR)


def _forward(client, server, request):
    with suppress(OSError):
        while data := client.recv(1 << 16):
            request += data
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)
