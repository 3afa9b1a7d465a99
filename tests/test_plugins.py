"""Third-party packages, installed by pip and found through their entry points."""

import subprocess
import sys
import textwrap

import pytest

from agentloop import Agent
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
