"""Third-party packages, installed by pip and found through their entry points."""

import re
import subprocess
import sys
import textwrap
from importlib.metadata import version

import pytest

from agentloop import Agent, discovery
from agentloop.errors import ConfigurationError

PARROT = """
from agentloop import hookimpl
from agentloop.errors import ProviderUnavailable
from agentloop.provider import ModelResponse, StopReason
from agentloop.transcript import TextPart

class Parrot:
    name = "parrot"

    def __init__(self, settings):
        self.model, self.calls = settings.require("PARROT_MODEL"), 0

    def complete(self, request):
        self.calls += 1
        if self.calls == 1:
            raise ProviderUnavailable("Asleep.")
        echo = TextPart(text=request.messages[-1].text)
        return ModelResponse(content=(echo,), stop_reason=StopReason.END_TURN)

class Shout:
    @hookimpl
    def on_conversation_end(self, summary):
        print("heard", summary.status)
"""
PACKAGES = {
    "parrot": (
        PARROT,
        {"providers": {"parrot": "Parrot", "twin": "Parrot"}, "hooks": {"shout": "Shout"}},
    ),
    "broken": ("raise RuntimeError('no luck')", {"providers": {"broken": "Any", "twin": "Any"}}),
}
ENV = {"PARROT_API_KEY": "k", "PARROT_MODEL": "grey", "LLM_RETRY_WAIT_SECONDS": "0.001"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("plugins")
    for name, (source, groups) in PACKAGES.items():
        (root / name / f"acme_{name}").mkdir(parents=True)
        (root / name / f"acme_{name}/__init__.py").write_text(source)
        project = f"""
            [build-system]
            requires = ["hatchling"]
            build-backend = "hatchling.build"
            [project]
            name = "acme-{name}"
            version = "1.0"
        """
        lines = [textwrap.dedent(project)]
        for group, entries in groups.items():
            lines.append(f'[project.entry-points."agentloop.{group}"]')
            lines += [f'{entry} = "acme_{name}:{target}"' for entry, target in entries.items()]
        (root / name / "pyproject.toml").write_text("\n".join(lines))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", root / "site", *(root / n for n in PACKAGES)], check=True)
    return root / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def test_a_minimal_provider_works_with_retries_beside_a_broken_one(installed, mode, capsys):
    seen = []
    with Agent.from_env(ENV) as agent:
        result = mode.run(agent, "Polly!", events=seen)
    summary = result.summary
    assert (result.text, summary.provider, summary.model) == ("Polly!", "parrot", "grey")
    assert summary.provider_retries == 1
    assert [event.text for event in seen if hasattr(event, "text")] == ["Polly!"] * mode.streamed
    assert capsys.readouterr().out == ""  # installing a hook does not switch it on


def test_a_hook_is_found_by_name(installed, capsys):
    Agent.from_env(ENV, hooks=["shout"]).run("Polly!")
    assert capsys.readouterr().out == "heard completed\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("broken", "from acme-broken 1.0 failed to load: RuntimeError: no luck"),
        ("twin", r'acme-\w+ 1.0 and acme-\w+ 1.0 both provide.*"twin@acme-parrot"'),
        ("twin@acme-broken", "from acme-broken 1.0 failed to load"),
        ("absent", r'"agentloop-core\[NAME\] @ git\+URL". No registry'),
        ("parrot@acme-broken", 'No provider named .* Write "parrot@acme-parrot"'),
    ],
)
def test_a_plugin_that_cannot_be_used_is_named_when_chosen(installed, name, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent.from_env({}, model=name)


def test_a_name_that_two_packages_offer_is_chosen_with_its_package(installed, capsys):
    agent = Agent.from_env(ENV, model="twin@Acme_Parrot:grey@2", hooks=["shout@acme-parrot"])
    assert agent.run("Polly!") == "Polly!"
    assert capsys.readouterr().out == "heard completed\n"


def write_distribution(site, name, release, entry_points="", metadata=""):
    info = site / f"{name.replace('-', '_')}-{release}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n{metadata}")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.fixture
def load_on_core(tmp_path, monkeypatch):
    """Loads a hook whose package declares these versions, on a core of that version."""

    def load(core, declared, target):
        lines = ["[agentloop.hooks]", f"meter = {target}", "[agentloop.core]"]
        lines += [f"{each} = acme_meter" for each in declared]
        write_distribution(tmp_path, "acme-meter", "1.4", "\n".join(lines))
        write_distribution(tmp_path, "agentloop-core", core)
        monkeypatch.syspath_prepend(tmp_path)
        return discovery.load("hooks", "meter")

    return load


@pytest.mark.parametrize(
    ("core", "declared"),
    [
        ("0.2.0+git", ["0.2"]),
        ("0.2.1rc1", ["0.2"]),
        ("0.2.10", ["0.2.9"]),
        ("0.3.0", ["0.2", "0.3"]),
        ("0.3.0", []),
    ],
)
def test_a_plugin_loads_on_a_core_that_it_does_not_exclude(load_on_core, core, declared):
    assert load_on_core(core, declared, "textwrap:dedent") is textwrap.dedent


@pytest.mark.parametrize(
    ("core", "declared"),
    [
        ("0.3.0+git", ["0.1", "0.2"]),
        ("0.2.0+git", ["0.3"]),
        ("0.20.0", ["0.2"]),
        ("0.2.0+git", ["0.2.1"]),
        ("0.2.0", ["0"]),
        ("0.2.0", ["latest"]),
    ],
)
def test_a_plugin_for_another_core_is_refused_before_it_is_imported(load_on_core, core, declared):
    sentence = f"acme-meter 1.4 works with agentloop-core {' or '.join(declared)}, but {core} is"
    with pytest.raises(ConfigurationError, match=re.escape(sentence)):
        load_on_core(core, declared, "no_such_module:Meter")


def test_a_plugin_that_pins_an_old_core_and_fails_names_both_versions(tmp_path, monkeypatch):
    entry = "[agentloop.hooks]\nmeter = agentloop.loop:Gone"
    pin = "Requires-Dist: agentloop-core==0.1.0+git"
    write_distribution(tmp_path, "acme-meter", "1.4", entry, pin)
    monkeypatch.syspath_prepend(tmp_path)
    versions = f"(on agentloop-core {version('agentloop-core')}, but written for 0.1.0+git)"
    with pytest.raises(ConfigurationError, match=f"1.4 failed to load: .*{re.escape(versions)}"):
        discovery.load("hooks", "meter")


@pytest.mark.parametrize("key", ["MOLE_API_KEY", "MOLE_TOKEN", "MOLE_CLIENT_SECRET"])
def test_any_kind_of_key_chooses_a_provider_or_says_why_it_cannot(tmp_path, monkeypatch, key):
    module = key.lower()
    (tmp_path / f"{module}.py").write_text(
        "from agentloop.discovery import provider\n"
        "from agentloop.testing import FakeClient\n"
        f"build = provider('Mole', key={key!r})(lambda settings: FakeClient('Dug.'))"
    )
    entry = f"[agentloop.providers]\nmole = {module}:build\n"
    write_distribution(tmp_path, "acme-mole", "1.4", entry)
    monkeypatch.syspath_prepend(tmp_path)
    assert Agent.from_env({key: "k"}).run("Dig.") == "Dug."

    declared = tmp_path / "acme_mole-1.4.dist-info/entry_points.txt"
    declared.write_text(f"{entry}[agentloop.core]\n0.1 = {module}")
    with pytest.raises(ConfigurationError, match=r"1.4 works with agentloop-core 0.1, but"):
        Agent.from_env({key: "k"})


def test_nothing_is_imported_or_started_until_it_is_used():
    program = """
import sys, threading
import agentloop

def loaded():
    heavy = "httpx openai anthropic jsonschema asyncio".split()
    plugins = {name.partition(".")[0] for name in sys.modules if name.startswith("agentloop_")}
    return sorted(plugins | sys.modules.keys() & heavy)

print(loaded(), threading.active_count())
agentloop.Agent.from_env({"OPENAI_API_KEY": "k"})
print(loaded(), threading.active_count())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == ["[] 1", "['agentloop_openai', 'httpx'] 1"]
