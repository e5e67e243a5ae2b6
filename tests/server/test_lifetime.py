"""Clients that leave or stall, a full queue, and an engine that hangs or faults."""

import socket
import threading
from contextlib import ExitStack

import pytest

from tests.scripted import scripted_model
from tests.server.families import prompt_of
from tests.server.serving import HELLO, PATIENCE, events_of, process, read_until, serving, wait_until
from tritonkern.runtime.errors import NotFiniteError
from tritonkern.server import answering, dispatcher, server, wire

ROUTE, LONG = "/v1/completions", 10**6


def script(request):
    return {"endless": [ord("a")] * LONG, "nan": ["so far", NotFiniteError("NaN")]}.get(prompt_of(request), "fine")


def model_that_reads_until(is_read, **settings):
    """Until the event is set, steps give nothing, as while a long prompt is read."""
    model = scripted_model(script, context=LONG, **settings)
    step = model.engine.step
    model.engine.step = lambda: step() if is_read.wait(0.001) else []
    return model


def answer_to(caller):
    return caller.post(ROUTE, prompt="short")["choices"][0]["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(monkeypatch, stream):
    monkeypatch.setattr(dispatcher, "MAX_BACKLOG", LONG)
    endless, is_read = {"prompt": "endless", "stream": stream}, threading.Event()
    with serving(model_that_reads_until(is_read, slots=1)) as caller:
        engine = caller.engine

        def join():
            count, connection = len(engine.added), caller.open(ROUTE, endless)
            wait_until(lambda: len(engine.added) > count)
            return connection, engine.added[-1]

        def leave(connection, request):
            connection.close()
            wait_until(lambda: request in engine.aborted)

        reading, queued, decoding = join(), join(), join()
        leave(*queued)
        assert engine.aborted == [queued[1]]
        leave(*reading)
        is_read.set()
        wait_until(lambda: caller.call("/metrics").text.count("n_busy_slots_per_decode 0.0\n") == 0)
        leave(*decoding)
        assert answer_to(caller) == "fine"


def test_a_client_that_stops_reading_loses_its_slot(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_BACKLOG", 500)
    monkeypatch.setattr(server, "listen", small_buffers(server.listen))
    with serving(scripted_model(script, context=LONG, slots=1)) as caller:
        step = caller.engine.step
        caller.engine.step = lambda: threading.Event().wait(1e-4) or step()
        with caller.open(ROUTE, {"prompt": "endless", "stream": True}) as stalled:
            wait_until(lambda: caller.engine.added)
            assert answer_to(caller) == "fine"
            *chunks, last = events_of(read_until(stalled))
    assert last["error"]["code"] == 408 and 500 < len(chunks) < LONG


def small_buffers(listen):
    def listening(settings):
        listener = listen(settings)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    return listening


def test_a_body_that_never_comes(monkeypatch):
    monkeypatch.setattr(wire, "CLIENT_SECONDS", 0.01)
    with serving(scripted_model(script)) as caller, caller.open(ROUTE, {"prompt": "short"}, unsent=1) as stalled:
        assert read_until(stalled).startswith("HTTP/1.1 408")


def test_a_full_queue_refuses_and_recovers():
    is_read = threading.Event()
    with serving(model_that_reads_until(is_read, slots=1), max_queue=2) as caller, ExitStack() as stack:
        waiting = [stack.enter_context(caller.open(ROUTE, {"prompt": "short"})) for _ in range(3)]
        wait_until(lambda: "requests_deferred 2\n" in caller.call("/metrics").text)
        assert caller.call(ROUTE, {"prompt": "short"}).json["error"]["type"] == "unavailable_error"
        assert caller.call("/health").status == 200
        is_read.set()
        assert all('"text":"fine"' in read_until(connection) for connection in waiting)
        assert answer_to(caller) == "fine"
        assert caller.call(ROUTE, {"prompt": "short", "n": 4}).status == 400  # it could never fit


@pytest.mark.parametrize(
    "path, ping", [("/v1/chat/completions", b"\n:\n\n"), ("/v1/messages", b"event: ping"), ("/responses", b'number":3')]
)
def test_pings_while_a_prompt_is_read(monkeypatch, path, ping):
    monkeypatch.setattr(answering, "PING_SECONDS", 0.01)
    is_read, body = threading.Event(), {"messages": HELLO, "input": "Hi", "stream": True}
    with serving(model_that_reads_until(is_read)) as caller, caller.open(path, body) as connection:
        assert '"f"' not in read_until(connection, ping)
        is_read.set()
        assert '"f"' in read_until(connection)


def test_a_failed_request_harms_no_other(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_BACKLOG", LONG)
    with serving(scripted_model(script, context=LONG)) as caller:
        *chunks, last = caller.post(ROUTE, prompt="nan", stream=True)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "so far"
        assert last["error"] == {"code": 500, "message": "NotFiniteError: NaN", "type": "server_error"}
        assert caller.call(ROUTE, {"prompt": ["endless", "nan"]}).status == 500
        wait_until(lambda: list(map(prompt_of, caller.engine.aborted)) == ["endless"])
        assert answer_to(caller) == "fine"


def test_a_hang_ends_the_process(tmp_path):
    with process(tmp_path / "log", "quick", "--step-timeout", 1) as caller, caller.open(ROUTE, {"prompt": "hang"}):
        assert caller.process.wait(PATIENCE) == 1
    assert "Timeout" in caller.log.read_text() and "failing_step" in caller.log.read_text()


def test_a_fault_ends_the_process(tmp_path):
    with process(tmp_path / "log", "quick") as caller, caller.open(ROUTE, {"prompt": "stuck"}, unsent=1):
        assert caller.call(ROUTE, {"prompt": "fault"}).json["error"]["message"] == "the engine failed"
        assert caller.process.wait(PATIENCE) == 1
    log = caller.log.read_text()
    assert log.endswith("tritonkern: the engine failed: HIP error: an illegal memory access\n")
    assert log.count("Traceback") == 1
