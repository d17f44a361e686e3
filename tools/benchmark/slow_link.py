"""A relay on loopback that stands for the way to a bucket: 30 ms for each request, and 40 MB/s for each connection."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

LATENCY_SECONDS = 0.03
BYTES_PER_SECOND = 40e6
_BURST_SECONDS = 0.005  # that a connection may catch up, after this process was kept waiting


class SlowLink(socketserver.ThreadingTCPServer):
    """Listens on `port`, and carries each connection to `server_port`."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, port: int, server_port: int) -> None:
        super().__init__(("127.0.0.1", port), _Connection)
        self.server_port = server_port


class _Connection(socketserver.BaseRequestHandler):
    server: SlowLink
    awaits_answer = False

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.server_port)) as upstream:
            answers = threading.Thread(target=self.carry, args=(upstream, self.request), daemon=True)
            answers.start()
            self.carry(self.request, upstream)
            answers.join()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        is_request = source is self.request
        buffer = memoryview(bytearray(512 << 10))
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        due = 0.0
        with suppress(OSError):
            while count := source.recv_into(buffer):
                due = max(due, time.monotonic() - _BURST_SECONDS) + count / BYTES_PER_SECOND
                if self.awaits_answer and not is_request:
                    due += LATENCY_SECONDS
                self.awaits_answer = is_request
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(buffer[:count])
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
