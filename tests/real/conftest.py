"""Real servers on 127.0.0.1, running the default model of the provider `local`.

They are installed from conda-forge on first use, into the user's cache.
"""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from programs import installed

from agentloop import Settings

HERE = Path(__file__).parent
MODEL = "smollm2"
CONTEXT = 320  # enough for the loop, and quick to overflow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, health_url, folder, **variables):
    """Run a server with a home of its own, so that it reads none of the user's settings."""
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not healthy(health_url):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        yield env
    finally:
        process.terminate()  # not kill: Ollama has a child to stop
        process.wait()


def healthy(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="session")
def gguf():
    from agentloop_local import model_file

    variables = {name: value for name, value in os.environ.items() if name != "LOCAL_MODEL"}
    return model_file(Settings(variables))


@pytest.fixture(scope="module")
def llama_server(gguf, tmp_path_factory):
    port = free_port()
    command = [installed("llama.cpp=*=cpu*") / "llama-server", "-m", gguf, "--alias", MODEL]
    command += ["--chat-template-file", HERE / "smollm2.jinja", "-c", str(CONTEXT), "-np", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"]
    url = f"http://127.0.0.1:{port}"
    with serving([*command, "--cache-ram", "0"], f"{url}/health", tmp_path_factory.mktemp("llama")):
        yield url


@pytest.fixture(scope="module")
def ollama(gguf, tmp_path_factory):
    program, folder = installed("ollama=*=cpu*") / "ollama", tmp_path_factory.mktemp("ollama")
    url = f"http://127.0.0.1:{free_port()}"
    template = (HERE / "smollm2.gotmpl").read_text()
    recipe = f'FROM "{gguf}"\nPARAMETER num_ctx {CONTEXT}\nTEMPLATE """{template}"""\n'
    (folder / "Modelfile").write_text(recipe)
    with serving([program, "serve"], url, folder, OLLAMA_HOST=url, OLLAMA_NO_CLOUD="1") as env:
        created = subprocess.run(
            [program, "create", MODEL], cwd=folder, env=env, capture_output=True
        )
        assert created.returncode == 0, created.stderr[-500:]
        yield url
    shutil.rmtree(folder / ".ollama")  # its copy of the model
