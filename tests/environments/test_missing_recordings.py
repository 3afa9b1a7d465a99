"""The tests on recorded traffic may skip on a contributor's machine, but never in CI."""

import pytest


@pytest.mark.parametrize(
    ("ci", "folder", "outcome"),
    [
        ("", "", pytest.skip.Exception),
        ("true", "", pytest.fail.Exception),
        ("true", "missing", pytest.fail.Exception),
        ("", ".", pytest.fail.Exception),
    ],
)
def test_without_recordings(request, monkeypatch, tmp_path, ci, folder, outcome):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("AGENTLOOP_RECORDINGS", folder)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as caught:
        request.getfixturevalue("recordings")
    assert caught.type is outcome
