"""A proxy in front of the tests' PostgreSQL, so that one test's database can fail while the server stays up."""

import contextlib
import socket
import threading

import sqlalchemy as sa


class Proxy:
    def __init__(self, url):
        url = sa.make_url(url)
        self._host, self._port = url.query.get("host") or url.host, url.port or 5432
        self._listener = socket.create_server(("127.0.0.1", 0))
        own = url.difference_update_query(["host"]).set(host="127.0.0.1", port=self._listener.getsockname()[1])
        self.url = own.update_query_dict({"sslmode": "disable"}).render_as_string(hide_password=False)
        self.up = True
        self.drop_answer_to = None
        """The next message that holds these bytes reaches the server, and its sender is then cut off."""
        self._open = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.up = False
        while self._open:
            _close(self._open.pop())

    def close(self):
        self.cut()
        _close(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                if not self.up:
                    _close(client)
                    continue
                if self._host.startswith("/"):
                    server = socket.socket(socket.AF_UNIX)
                    server.connect(f"{self._host}/.s.PGSQL.{self._port}")
                else:
                    server = socket.create_connection((self._host, self._port))
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open += [client, server]
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, upstream):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if upstream and self.drop_answer_to and self.drop_answer_to in data:
                    self.drop_answer_to = None
                    _close(source)
                target.sendall(data)
        _close(target)


def _close(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
