"""Serves the model with llama.cpp."""

import contextlib
from pathlib import Path

import httpx

from stepline.operators.local import programs
from stepline.operators.local.processes import Child, free_ports
from tests.real_model import weights

# The opt-in tests overflow a window of this size.
WINDOW = 2048


@contextlib.contextmanager
def llama_server(folder, threads):
    """The server's process and its `/v1` URL, once the model is loaded."""
    program = programs.conda_prefix("llama.cpp", ["llama.cpp * cpu*"]) / "bin" / "llama-server"
    model, (port,) = weights.gguf_file(), free_ports(1)
    command = [program, "--model", model, "--offline", "--no-webui"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", threads]
    command += ["--ctx-size", WINDOW, "--parallel", 1]
    # Tasks take turns in the one slot. This restores each one's cached prompt when it is back.
    command += ["--slot-prompt-similarity", 0, "--cache-ram", 1024]
    command += ["--jinja", "--chat-template-file", Path(__file__).with_name("chat.jinja")]
    # The BLAS library has threads of its own.
    environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    child = Child("llama-server", list(map(str, command)), folder / "llama.log", environment)
    url = f"http://127.0.0.1:{port}/v1"
    child.wait_until(lambda: _is_loaded(url))
    try:
        yield child, url
    finally:
        child.stop(0)


def _is_loaded(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
