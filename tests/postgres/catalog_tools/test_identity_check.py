"""What `catalog check` reports about `account.identity`."""

import pytest

from tests.support.catalog_project import CATALOG_HEADER


@pytest.mark.parametrize(
    ("key_type", "identity", "expected_error", "expected_warning"),
    [
        ("smallint", None, None, None),
        ("uuid using md5(id::text)::uuid", None, None, None),
        ("varchar(20)", None, "is required, because account.key is neither an integer nor a UUID", None),
        ("text", "id || :account", None, None),
        ("text", "nullif(id, '2')", "is NULL for 1 of the accounts, such as '2'", None),
        ("text", "created_at", 'column "created_at" does not exist', None),
        ("text", "id || NOW ()", "uses NOW, so its value changes", None),
        ("text", "length(id)", None, "repeats another account's value for 1 of the accounts"),
    ],
)
def test_identity_findings(catalog_project, key_type, identity, expected_error, expected_warning):
    identity_line = f'\nidentity = "{identity}"' if identity else ""
    catalog_project.path.write_text(CATALOG_HEADER.replace('key = "id"', f'key = "id"{identity_line}'))
    findings = catalog_project.check_catalog(f"alter table accounts alter id type {key_type}")
    for messages, expected_text in ((findings.errors, expected_error), (findings.warnings, expected_warning)):
        assert len(messages) == bool(expected_text), messages
        assert all(message.startswith(f"account.identity: {expected_text}") for message in messages), messages
