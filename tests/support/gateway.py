"""A broker proxy that, like Azure Event Hubs, closes the connection when a request is too large."""

import contextlib
import socket
import socketserver
import threading

_LENGTH_PREFIX_BYTES = 4
_RECORDED_PREFIX_BYTES = 2000


class _ProxyHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.upstream_port)) as broker:
            threading.Thread(target=self._forward_responses, args=(broker,), daemon=True).start()
            while length_prefix := self.rfile.read(_LENGTH_PREFIX_BYTES):
                request_size = int.from_bytes(length_prefix)
                self.server.request_sizes.append(request_size)
                if request_size > SizeLimitingProxy.MAX_REQUEST_BYTES:
                    break
                request = self.rfile.read(request_size)
                broker.sendall(length_prefix + request)
                self.server.request_prefixes.append(request[:_RECORDED_PREFIX_BYTES])
            broker.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, broker):
        with contextlib.suppress(OSError, ValueError):
            while chunk := broker.recv(65536):
                self.wfile.write(chunk)
            self.connection.shutdown(socket.SHUT_RDWR)


class SizeLimitingProxy(socketserver.ThreadingTCPServer):
    """Forwards Kafka requests to the loopback `upstream_port`, and records their sizes and first bytes."""

    MAX_REQUEST_BYTES = 1_046_528
    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port = upstream_port
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.request_sizes = []
        self.request_prefixes = []
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
