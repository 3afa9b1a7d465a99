"""Finding, downloading and converting models, against a stand-in for the hub on 127.0.0.1."""

import hashlib
import json
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest
from agentloop_local import model_file
from agentloop_local.facts import read_facts

from agentloop import Settings
from agentloop.errors import AuthError, ConfigurationError, ModelNotFound, ProviderUnavailable

FETCH = (
    "import os, agentloop, agentloop_local;"
    "print(agentloop_local.model_file(agentloop.Settings(os.environ)))"
)


def tiny_model():
    """Row n of the one matrix holds the number n, so that its new place can be seen."""
    rows = np.arange(32, dtype=np.float32).repeat(32)
    data = (rows.view(np.uint32) >> 16).astype("<u2").tobytes()
    entry = {"dtype": "BF16", "shape": [32, 32], "data_offsets": [0, len(data)]}
    header = json.dumps({"model.layers.0.self_attn.q_proj.weight": entry}).encode()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    files = {
        "config.json": {**sizes, "vocab_size": 4, "rms_norm_eps": 1e-5, "rope_theta": 1e4},
        "tokenizer.json": {
            "added_tokens": [{"id": 0, "content": "</s>"}],
            "model": {"vocab": {"ab": 3, "</s>": 0, "a": 1, "b": 2}, "merges": ["a b"]},
        },
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": "{{ messages }}"},
    }
    weights = struct.pack("<Q", len(header)) + header + data
    texts = {name: json.dumps(content).encode() for name, content in files.items()}
    return {**texts, "model.safetensors": weights, "my model.gguf": b"ready"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.seen.append((self.command, self.path, self.headers))
        name = self.path.rpartition("/")[2].replace("%20", " ")
        body = self.server.files.get(name, b"")
        status, code = (403, "GatedRepo") if "gated" in name else (404, "EntryNotFound")
        self.send_response(200 if body else status)
        self.send_header("X-Error-Code", "" if body else code)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:100])
        if self.path.endswith(".safetensors"):
            self.server.midway.set()
            self.server.go_on.wait()
        self.wfile.write(body[100:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.seen, server.handle_error = tiny_model(), [], lambda *_: None
        server.midway, server.go_on = threading.Event(), threading.Event()
        server.go_on.set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "hf_madeUp",
            "LOCAL_CACHE_DIR": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.go_on.set()
        server.shutdown()


def fetching(hub, tmp_path):
    env = {"PATH": os.defpath, "HOME": str(tmp_path), **hub.env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", FETCH], env=env, **pipes)


def test_the_default_model_is_fetched_and_converted_once(hub, capsys):
    path = model_file(Settings(hub.env))
    output = capsys.readouterr()
    assert (output.out, "GB" in output.err.splitlines()[0]) == ("", True)
    assert {each.suffix for each in path.parent.iterdir()} <= {".gguf", ".lock"}
    facts = read_facts(path)
    assert (facts.context_length, facts.special, facts.eos) == (64, {"</s>": 0}, "</s>")
    [tensor] = gguf.GGUFReader(path).tensors
    first_head = gguf.dequantize(tensor.data, tensor.tensor_type)[:8, 0].round().tolist()
    assert (tensor.name, first_head) == ("blk.0.attn_q.weight", [0, 4, 1, 5, 2, 6, 3, 7])
    hub.seen.clear()
    assert model_file(Settings(hub.env)) == path
    assert (hub.seen, capsys.readouterr().err) == ([], "")


def test_a_killed_download_leaves_nothing_broken(hub, tmp_path):
    hub.go_on.clear()
    with fetching(hub, tmp_path) as process:
        assert hub.midway.wait(60)
        process.kill()
    hub.go_on.set()
    assert read_facts(model_file(Settings(hub.env))).context_length == 64


def test_an_interrupted_conversion_leaves_no_model_and_keeps_the_download(hub, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "write_tensors_to_file", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model_file(Settings(hub.env))
    hub.seen.clear()
    assert read_facts(model_file(Settings(hub.env))).context_length == 64
    assert "GET" not in [method for method, _, _ in hub.seen]


def test_two_processes_share_one_download_and_report_nothing(hub, tmp_path):
    hub.go_on.clear()
    with fetching(hub, tmp_path) as first:
        midway = hub.midway.wait(60)
        with fetching(hub, tmp_path) as second:
            news = second.stderr.readline()
            hub.go_on.set()
            assert first.communicate()[0] == second.communicate()[0] != ""
    assert (midway, news[:7], first.returncode, second.returncode) == (True, "Waiting", 0, 0)
    assert [method for method, _, _ in hub.seen].count("GET") == 4
    assert all("/resolve/" in path for _, path, _ in hub.seen)
    assert not any("agent/" in headers["user-agent"] for _, _, headers in hub.seen)


@pytest.mark.parametrize(
    "name",
    [
        "ada/tiny/my model.gguf",
        "hf://ada/tiny/my model.gguf",
        "https://huggingface.co/ada/tiny/blob/main/my%20model.gguf",
        "https://huggingface.co/ada/tiny/resolve/main/my%20model.gguf?download=true",
    ],
)
def test_a_file_on_the_hub_is_downloaded_once(hub, name):
    settings = Settings({**hub.env, "LOCAL_MODEL": name})
    assert model_file(settings).read_bytes() == b"ready"
    assert {path for _, path, _ in hub.seen} == {"/ada/tiny/resolve/main/my%20model.gguf"}
    hub.seen.clear()
    assert (model_file(settings).name, hub.seen) == ("my model.gguf", [])


@pytest.mark.parametrize(("name", "error"), [("lost", ModelNotFound), ("gated", AuthError)])
def test_the_hubs_refusal_says_what_to_do(hub, name, error):
    with pytest.raises(error, match="HF_TOKEN"):
        model_file(Settings(hub.env, model=f"ada/tiny/{name}.gguf"))


def test_a_cache_that_cannot_be_written_names_its_variable(hub, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(ProviderUnavailable, match="LOCAL_CACHE_DIR"):
        model_file(Settings(hub.env))


def test_a_path_may_start_at_home_and_the_named_model_outranks_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.gguf").touch()
    settings = Settings.from_env({"LOCAL_MODEL": "b.gguf"}, model="local:~/a.gguf")
    assert model_file(settings) == tmp_path / "a.gguf"


@pytest.mark.parametrize("name", ["lost.gguf", "models/q8/lost.gguf", "models", "ada/tiny", "."])
def test_a_missing_file_is_not_looked_for_on_the_hub(hub, name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(ConfigurationError, match=r"OWNER/REPOSITORY/FILE\.gguf"):
        model_file(Settings(hub.env, model=name))
    assert not hub.seen


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "whole GGUF"),
        (lambda data: b"<html>", "whole GGUF"),
        (lambda data: data[:-200], "whole GGUF"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture mamba.*compatible"),
        (lambda data: data.replace(b"chat_template", b"chat_xxxxxxxx"), "a chat model"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_reason(hub, damage, message):
    path = model_file(Settings(hub.env))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigurationError, match=message):
        read_facts(path)


def test_importing_the_plugin_loads_no_heavy_library():
    heavy = {"gguf", "huggingface_hub", "jinja2", "numpy", "openvino"}
    code = f"import sys, agentloop_local; sys.exit(list({heavy} & sys.modules.keys()) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
