"""Stands in for llama-server. The token after n is n + 1, and the n-th request reads its prompt in 10 n ms.

`--fault` picks a way to go wrong. Starts and requests are appended to server.jsonl in the working folder.
"""

import argparse
import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

END = 9


def log(**entry):
    with open("server.jsonl", "a") as file:
        print(json.dumps(entry), file=file)


class Handler(BaseHTTPRequestHandler):
    requests = 0

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.answer(200, {"status": "ok"})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        log(**request)
        Handler.requests += 1
        if options.fault == "error":
            return self.answer(500, {"error": "out of | memory"})
        if options.fault == "kill-worker":
            os.kill(os.getppid(), signal.SIGKILL)
        if options.fault == "hang-and-signal":
            os.kill(os.getppid(), signal.SIGUSR1)
        if options.fault in ("hang", "hang-and-signal", "kill-worker"):
            signal.pause()
        prompt, count = request["prompt"], request["n_predict"]
        tokens = [prompt[-1] + 1 + step + (options.fault == "diverge" and step > 0) for step in range(count)]
        if END in tokens and not request.get("ignore_eos") and options.fault != "no-stop":
            tokens = tokens[: tokens.index(END) + 1]
        read = 1 if request["cache_prompt"] or options.fault == "cache" else len(prompt)
        timings = {"prompt_n": read, "prompt_ms": 10 * self.requests, "predicted_ms": 20 * (len(tokens) - 1)}
        self.answer(200, {"tokens": tokens, "timings": timings})


if __name__ == "__main__":
    if sys.argv[1] in ("--version", "--list-devices"):
        print("version: 7 (fake)" if sys.argv[1] == "--version" else "Available devices:\n  ROCm0: Fake card")
        sys.exit()
    parser = argparse.ArgumentParser()
    for flag in ("--fault", "--model", "--ctx-size", "--parallel", "--host", "--port"):
        parser.add_argument(flag)
    options = parser.parse_args()
    log(pid=os.getpid(), host=options.host, variables=dict(os.environ))
    if options.fault == "no-load":
        sys.exit(5)
    HTTPServer(("127.0.0.1", int(options.port)), Handler).serve_forever()
