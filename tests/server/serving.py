"""Servers for tests, on loopback: in a thread of this process, or in a process of their own."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from tritonkern.server.server import Server
from tritonkern.server.settings import Settings

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "Hi"}]
# Only a test that is about to fail waits this long.
PATIENCE = 120


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Caller:
    def __init__(self, url):
        self.url, self.address = url, (urlsplit(url).hostname, urlsplit(url).port)

    def call(self, path, body=None, headers=None, method=None):
        """A GET, or a POST of bytes or of JSON. The answer's `json` is a list of events if it is a stream."""
        with closing(HTTPConnection(*self.address, timeout=PATIENCE)) as connection:
            data = json.dumps(body) if isinstance(body, dict | list) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            text, kind = response.read().decode(), response.getheader("content-type")
        parsed = json.loads(text) if kind == "application/json" else events_of(text)
        return SimpleNamespace(status=response.status, headers=response.headers, text=text, json=parsed)

    def post(self, path, **body):
        answer = self.call(path, body)
        assert answer.status == 200, answer.text
        return answer.json

    def open(self, path, body, unsent=0):
        """A socket with a small buffer, on which a request has been sent but for its last `unsent` bytes."""
        connection, data = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(self.address)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data[: len(data) - unsent])
        return connection


def events_of(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def read_until(connection, mark=None):
    """With no mark, until the server closes."""
    received = bytearray()
    while (mark is None or mark not in received) and (chunk := connection.recv(1 << 16)):
        received += chunk
    assert mark is None or mark in received
    return received.decode()


@contextmanager
def serving(model, **settings):
    with Server(Settings(port=0, **settings)) as server:
        service = server.prepare(model)
        (thread := threading.Thread(target=server.run, args=(service,))).start()
        caller = Caller(server.url)
        caller.engine = model.engine
        try:
            wait_until(lambda: caller.call("/health").status == 200)
            yield caller
        finally:
            service.worker.stop()
            thread.join()


@contextmanager
def process(log, *arguments, module="tests.server.scripted_serve", ready=True, **variables):
    """`tritonkern serve` with these arguments. Its stderr goes to the file `log`."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-m", module, "serve", "--port", "0", *map(str, arguments)]
    with log.open("w") as stderr:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr, env=environment | variables)
    try:
        wait_until(lambda: re.search(r"http://\S+\n", log.read_text()) or child.poll() is not None)
        assert child.poll() is None, log.read_text()
        caller = Caller(re.search(r"http://\S+", log.read_text())[0])
        caller.process, caller.log = child, log
        wait_until(lambda: not ready or child.poll() is not None or caller.call("/health").status == 200)
        yield caller
    finally:
        child.kill()
        child.communicate()
