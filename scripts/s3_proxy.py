"""A proxy in front of an S3 server on loopback, which records requests and can spoil them."""

import http.client
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

KEY, SECRET = "tester", "a-secret-of-the-tests"
Fault = str | float | None
"""`drop` the request, `lose` its answer, `cut` that short, `ignore` its conditions, answer with a
status such as `503`, or wait so many seconds. None passes it on."""


def environment(port: int) -> dict[str, str]:
    """Variables that point every S3 client at this port, and at no metadata service."""
    url = f"http://127.0.0.1:{port}"
    return {
        **{"AWS_ENDPOINT_URL": url, "AWS_METADATA_ENDPOINT": url, "AWS_REGION": "us-east-1"},
        **{"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET},
        **{"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"},
    }


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.fault: Callable[[str, str], Fault] = lambda method, path: None
        self.served: list[tuple[str, str]] = []
        """The method and path of each request that the server has accepted, in order."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def relay(self) -> None:
        length, path = int(self.headers.get("Content-Length", 0)), unquote(self.path)
        with suppress(OSError):  # The client may have been killed.
            if len(body := self.rfile.read(length)) == length:
                self._relay(body, path, self.server.fault(self.command, path))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _relay(self, body: bytes, path: str, fault: Fault) -> None:
        if fault == "drop":
            return
        if isinstance(fault, str) and fault.isdigit():
            self.send_error(int(fault))
            return
        time.sleep(fault if isinstance(fault, float) else 0)
        asked = self.headers.items()
        headers = {k: v for k, v in asked if fault != "ignore" or not k.lower().startswith("if-")}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            content = (answer := upstream.getresponse()).read()
        if answer.status < 300:
            self.server.served.append((self.command, path))
        if fault == "lose":
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    def log_message(self, *_: object) -> None:
        pass
