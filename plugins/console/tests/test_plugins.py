"""The `plugins` command."""

import os
from importlib.metadata import version


def test_plugins_shows_needs_and_failures_but_no_values(agentloop, install):
    install("broken_plugin", "print('noise')\nraise RuntimeError('no disk')", hooks="broken")
    os.environ["OPENAI_API_KEY"] = "sk-secret"
    done = agentloop("plugins")
    assert f"  openai (agentloop-openai {version('agentloop-openai')})\n" in done.out
    assert "needs: OPENAI_API_KEY (set)" in done.out
    assert "'broken' from broken_plugin 1.0 failed to load: RuntimeError: no disk" in done.out
    assert "sk-secret" not in done.out
    del os.environ["COMPATIBLE_MODEL"]
    providers = {each["name"]: each for each in agentloop("plugins", "--json").json["providers"]}
    assert providers["compatible"]["missing"] == ["COMPATIBLE_MODEL"]
