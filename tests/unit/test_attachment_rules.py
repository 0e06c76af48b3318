"""The catalog's rules for attachments, the confinement of keys, and file names."""

import unicodedata
from pathlib import PureWindowsPath

import pytest
from hypothesis import given, settings, strategies

from offramp.catalog.diagnostics import CatalogError
from offramp.catalog.loader import parse_catalog
from offramp.catalog.model import StoreSection
from offramp.catalog.object_keys import bind_prefix, build_object_key
from offramp.engine.full.attachments.paths import MAX_FILENAME_BYTES, sanitize_filename
from offramp_infra.store_grants import list_store_grants
from tests.support.attachments import DOCUMENTS_SECTION, build_store_section
from tests.support.drivers import CATALOG_HEADER

ENDPOINT = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"prefix": "files/"}, "stores.uploads: prefix has no {account}"),
        ({"prefix": "files/{account}"}, 'stores.uploads.prefix: needs a "/" after {account}'),
        ({"prefix": "files/{account}_"}, 'needs a "/" after'),
        ({"prefix": "{tenant}/", "key_trusted": True}, "its only placeholder is {account}"),
        ({"prefix": "*/{account}/"}, "must not contain *"),
        ({"prefix": "../{account}/"}, "contain a segment"),
        ({"bucket": "s3://uploads"}, "stores.uploads.bucket: must be a bucket's name"),
        ({"secret_arn": "my-secret"}, "stores.uploads.secret_arn: must be a secret's complete ARN"),
        ({"kms_key_arn": "arn:aws:kms:eu-west-1:111122223333:alias/files"}, "not an alias"),
    ],
)
def test_invalid_store_is_rejected(settings, expected_message):
    with pytest.raises(CatalogError) as error:
        parse_catalog(CATALOG_HEADER + DOCUMENTS_SECTION + build_store_section(ENDPOINT, **settings))
    assert expected_message in error.value.message


def test_attachment_needs_its_store():
    with pytest.raises(CatalogError, match="stores: has no entry uploads, which tables"):
        parse_catalog(CATALOG_HEADER + DOCUMENTS_SECTION)


@pytest.mark.parametrize("key_name", ["key", "filename"])
def test_sql_of_an_attachment_cannot_read_other_rows(key_name):
    sql = {"key": '"storage_key"', "filename": '"name"'}[key_name]
    section = DOCUMENTS_SECTION.replace(f"{key_name} = {sql}", f'{key_name} = "(select max(name) from documents d)"')
    with pytest.raises(CatalogError, match=f"tables.documents.attachments.file.{key_name}: "):
        parse_catalog(CATALOG_HEADER + section + build_store_section(ENDPOINT))


@pytest.mark.parametrize("account", ["", ".", "..", "1/2", "../2", "1\\2"])
def test_account_id_cannot_leave_the_prefix(account):
    assert bind_prefix("accounts/{account}/", account) is None


@pytest.mark.parametrize("key", ["", "/", "..", "../2/a", "a/../../2/a", "..\\2\\a", "./a", "a/ .. /b", "é" * 512])
def test_key_cannot_leave_the_prefix(key):
    assert build_object_key("accounts/1/", key) is None


@pytest.mark.parametrize("key", ["a..b", "...", ".hidden", "a/b..", "%2e%2e/a"])
def test_other_keys_with_dots_are_valid(key):
    assert build_object_key("accounts/1/", key) == f"accounts/1/{key}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Größe 東京.pdf", "Größe 東京.pdf"),
        ("../x", "_.._x"),
        ("C:\\Users\\x.txt", "C__Users_x.txt"),
        ("CON", "_CON"),
        ("nul .tar.gz", "_nul .tar.gz"),
        ("console.log", "console.log"),
        ("", "file"),
        (" .. ", "file"),
        ("report. ", "report"),
        ("invoice\u202efdp.exe", "invoice_fdp.exe"),
        ("x" * 300 + ".tar.gz", "x" * 172 + ".tar.gz"),
        ("東" * 300 + ".pdf", "東" * 58 + ".pdf"),
    ],
)
def test_file_name_changes_only_where_it_is_unsafe(name, expected):
    assert sanitize_filename(name) == expected


@pytest.mark.long
@settings(derandomize=True, max_examples=200)
@given(strategies.text() | strategies.text("./\\ cConN:東\u0378", max_size=400))
def test_every_file_name_is_one_valid_segment(name):
    result = sanitize_filename(name)
    assert 0 < len(result.encode()) <= MAX_FILENAME_BYTES
    assert PureWindowsPath(result).parts == (result,)
    assert not result.startswith(".") and not result.endswith((".", " "))
    assert result.partition(".")[0].strip().upper() != "CON"
    assert {unicodedata.category(character) for character in result}.isdisjoint({"Cc", "Cn"})


def test_kms_key_is_granted_only_through_the_service_that_uses_it():
    key_arn = "arn:aws:kms:eu-west-1:111122223333:key/0a1b"
    secret_arn = "arn:aws:secretsmanager:eu-west-1:111122223333:secret:uploads-AbC123"
    for secret, expected_actions, service in (
        (None, ["s3:GetObject", "s3:ListBucket"], "s3"),
        (secret_arn, ["secretsmanager:GetSecretValue"], "secretsmanager"),
    ):
        store = StoreSection(bucket="uploads", key_trusted=True, secret_arn=secret, kms_key_arn=key_arn)
        *grants, key_grant = list_store_grants([store], "aws")
        assert [grant.action for grant in grants] == expected_actions
        conditions = {"StringEquals": {"kms:ViaService": f"{service}.eu-west-1.amazonaws.com"}}
        assert key_grant == ("kms:Decrypt", key_arn, conditions)
