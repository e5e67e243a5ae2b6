"""A folder with the version-1 spec, a toy model and a fake llama-server, from which real sessions are run."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from bench.protocol import ROOT

SAMPLES = Path(__file__).with_name("session_v1")


def runtime(name, adapter="stock", fault=None, environment="{}"):
    arguments = ["--fault", fault] if fault else []
    keys = f'kind = "llama.cpp"\nadapter = "{adapter}"\nserver = "./server"\narguments = {arguments}'
    return f"[runtimes.{name}]\n{keys}\nenvironment = {environment}\n"


def grid(mode, runtimes, length="all", new_tokens=1):
    keys = f'runtimes = {runtimes}\nmodels = ["toy"]\ncases = ["count"]\nlengths = {[length]}'
    return f'[[jobs]]\nmode = "{mode}"\n{keys}\nnew_tokens = {new_tokens}\ncontext = 64\n'


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Bench:
    def __init__(self, folder):
        self.folder, self.spec, self.out = folder, folder / "spec.toml", folder / "out"
        for name in ("spec.toml", "manifest.json"):
            shutil.copy(SAMPLES / name, folder)
        (folder / "toy.gguf").write_bytes(b"toy")
        fake = Path(__file__).with_name("fake_llama_server.py")
        (folder / "server").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{fake}" "$@"\n')
        (folder / "server").chmod(0o755)

    def edit(self, old, new):
        text = self.spec.read_text()
        assert old in text
        self.spec.write_text(text.replace(old, new))

    def use(self, *tables):
        """These tables take the place of the sample's jobs."""
        self.spec.write_text(self.spec.read_text().partition("[[jobs]]")[0] + "".join(tables))

    def hooked(self, name, code, fault=None):
        """A runtime whose worker runs `code` as Python starts."""
        (self.folder / name).mkdir()
        (self.folder / name / "sitecustomize.py").write_text(f"import os, pathlib, signal, sys\n{code}\n")
        return runtime(name, fault=fault, environment=f'{{ PYTHONPATH = "{name}" }}')

    def start(self, *options, **variables):
        command = [sys.executable, ROOT / "bench/session.py", self.spec, *(options or ("--out", self.out))]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)

    def run(self, *options, **variables):
        launcher = self.start(*options, **variables)
        self.stdout, self.stderr = launcher.communicate()
        assert "Traceback" not in self.stderr, self.stderr
        return launcher.returncode

    @property
    def session(self):
        return json.loads((self.out / "session.json").read_text())

    @property
    def outcomes(self):
        return [(job["outcome"], job["exit"]) for job in self.session["jobs"]]

    def report(self, index):
        return json.loads((self.out / "jobs" / self.session["jobs"][index]["job"] / "report.json").read_text())

    def served(self, key):
        """The fake server's log entries that have `key`: "pid" for starts, "prompt" for requests."""
        log = self.folder / "server.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [entry for entry in map(json.loads, lines) if key in entry]
