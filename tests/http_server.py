"""A static HTTP server on loopback."""

import contextlib
import gzip
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up whenever they like
            super().handle_error(request, address)


class FileHandler(Handler):
    def do_GET(self):
        root = self.server.root
        path = Path(os.path.normpath(root / unquote(urlsplit(self.path).path).lstrip("/")))
        if not (path.is_relative_to(root) and path.is_file()):
            return self.reply(404, 0)
        if self.server.compress:
            body = gzip.compress(path.read_bytes())
            self.reply(200, len(body), {"Content-Encoding": "gzip"})
            return self.wfile.write(body)
        size = path.stat().st_size
        status, start, stop, headers = 200, 0, size, {"ETag": f'"{size}-{path.stat().st_mtime_ns}"'}
        if self.server.ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            status, start, stop = 206, int(match[1]), min(int(match[2] or size) + 1, size)
            if start >= size:
                return self.reply(416, 0, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.reply(status, stop - start, headers)
        if self.command == "GET" and stop > start:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET

    def reply(self, status, length, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()


@contextlib.contextmanager
def http_server(root, *, ranges=True, compress=False):
    """Serve a folder, and yield the server: it has `url` and `root`, and both modes can be set on it."""
    server = Server(FileHandler)
    server.root, server.ranges, server.compress = Path(root).resolve(), ranges, compress
    try:
        yield server
    finally:
        server.stop()
