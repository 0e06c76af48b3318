"""The name heuristics of `offramp catalog init`."""

import pytest

from offramp_cli.catalog_draft.naming import split_words
from offramp_cli.catalog_draft.secret_detection import detect_secret_name


@pytest.mark.parametrize(
    "names",
    [
        ("project_tags", "ProjectTag", "projectTags", "PROJECT_TAGS", "project tag"),
        ("companies", "Company"),
        ("statuses", "status"),
        ("addresses", "Address"),
        ("batches", "batch"),
        ("caches", "cache"),
        ("movies", "movie"),
        ("keys", "key"),
        ("people", "person"),
        ("orgs", "organisation", "Organizations"),
        ("api_key_ids", "APIKeyID", "ApiKeyIDs"),
    ],
)
def test_variants_of_a_name_have_the_same_words(names):
    assert len({split_words(name) for name in names}) == 1


def test_secret_names_are_distinguished_from_ordinary_names():
    secret_names = (
        "password_digest PasswordHash apikey refreshToken totp access_code share_slug inviteLink webhook_url sig "
        "shareid accesscode licensekey slack_incoming_webhook api_key_v2 key_material seed_phrase cancel_url "
        "hostedInvoiceUrl security_answer"
    )
    ordinary_names = (
        "name zipcode postal_code currencyCode slug url email author passenger_name design keywords shipping_address "
        "token_type content_hash idempotency_key hashtag secretary access_group_id email_signature"
    )
    assert [name for name in secret_names.split() if not detect_secret_name(name)] == []
    assert [name for name in ordinary_names.split() if detect_secret_name(name)] == []
