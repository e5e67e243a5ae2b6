"""Starting a server on loopback, and ending it."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

HOST = "127.0.0.1"
EXIT_SECONDS = 30


def _is_ready(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def started(command: Sequence[object], variables: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    """The URL and the process id of a server that is ready. The end of its log explains an early exit."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = list(map(str, (*command, "--host", HOST, "--port", port)))
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(arguments, stdout=log, stderr=log, env={**os.environ, **variables})

        def check_running() -> None:
            if server.poll() is not None:
                log.seek(0)
                raise OSError(
                    f"the server exited with {server.returncode}: {log.read()[-2000:].decode(errors='replace')}"
                )

        try:
            while not _is_ready(port):
                check_running()
                time.sleep(0.1)
            yield f"http://{HOST}:{port}", server.pid
            check_running()
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(EXIT_SECONDS)
            server.kill()
            server.wait()
