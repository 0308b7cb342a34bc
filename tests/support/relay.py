"""A TCP relay on loopback that can lose the replies."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, address, unix_path=None):
        host, port = address.removeprefix("http://").split(":")
        self._upstream = (host, int(port))
        if unix_path:
            self._listener = socket.create_server(str(unix_path), family=socket.AF_UNIX)
            self.address = f"unix://{unix_path}"
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.loses_replies = False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._upstream)
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, is_reply):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if not (is_reply and self.loses_replies):
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
