"""Pytest checks of what providers and stores must do. Subclass one class in your own tests.

`ProviderConformance` is for a provider that talks HTTP, and `ClientConformance` for any other.
`CredentialConformance` adds checks for tokens that expire and requests that are signed.
`DatabaseStoreConformance` is for a store with the methods of `SQLiteStore`, and `StoreConformance`
for any other.
"""

import pytest

# Before they are imported, so that a failing check shows its values.
pytest.register_assert_rewrite(
    f"{__name__}._contract", f"{__name__}._credentials", f"{__name__}._over_http"
)
pytest.register_assert_rewrite(f"{__name__}._claims", f"{__name__}._database")

from agentloop.testing.conformance._claims import StoreConformance  # noqa: E402
from agentloop.testing.conformance._contract import ClientConformance  # noqa: E402
from agentloop.testing.conformance._credentials import CredentialConformance  # noqa: E402
from agentloop.testing.conformance._database import DatabaseStoreConformance  # noqa: E402
from agentloop.testing.conformance._over_http import ProviderConformance  # noqa: E402

__all__ = [
    "ClientConformance",
    "CredentialConformance",
    "DatabaseStoreConformance",
    "ProviderConformance",
    "StoreConformance",
]
