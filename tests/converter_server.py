"""Runs llama.cpp's converter in forks of one process, which imports torch and transformers once.

Each conversion still has a process of its own, and starts from the state after those imports.
"""

import gc
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

_VOLATILE_VARIABLES = ("PYTEST_CURRENT_TEST", "PYTHONPATH")
_LOG_FILE = "converter.log"


class ConverterServer:
    """Replaces the `subprocess` module in `converter/conversion.py`."""

    def __init__(self):
        self._process = self._variables = None

    def run(self, command, env, **_):
        variables = {name: env[name] for name in env if name not in _VOLATILE_VARIABLES}
        if variables != self._variables:  # libraries read them on import
            self.close()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._process = subprocess.Popen([sys.executable, "-P", __file__], env=env, **pipes)
            self._variables = variables
        *_, program, directory = command
        request = json.dumps([program, directory, str(Path.cwd())])
        print(request, file=self._process.stdin, flush=True)
        status = int(self._process.stdout.readline())
        return subprocess.CompletedProcess(
            command, status, stderr=Path(directory, _LOG_FILE).read_bytes()
        )

    def close(self):
        if self._process:
            self._process.communicate()
        self._process = self._variables = None


def serve_requests():
    gc.disable()
    import_module("menobit.targets.gguf.converter.driver")
    for line in sys.stdin:
        program, directory, working_directory = json.loads(line)
        if not (child_pid := os.fork()):
            os.chdir(working_directory)
            log = os.open(Path(directory, _LOG_FILE), os.O_WRONLY | os.O_CREAT)
            for descriptor, target in enumerate([os.open(os.devnull, os.O_RDONLY), log, log]):
                os.dup2(target, descriptor)
            sys.argv[1:] = [directory]
            exec(program, {})  # it exits the process
        print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve_requests()
