"""Offline pytest checks of the provider contract. Subclass one class in your own tests.

`ProviderConformance` is for a provider that talks HTTP, and `ClientConformance` for any other.
"""

import pytest

# Before they are imported, so that a failing check shows its values.
pytest.register_assert_rewrite(f"{__name__}._contract", f"{__name__}._over_http")

from agentloop.testing.conformance._contract import ClientConformance  # noqa: E402
from agentloop.testing.conformance._over_http import ProviderConformance  # noqa: E402

__all__ = ["ClientConformance", "ProviderConformance"]
