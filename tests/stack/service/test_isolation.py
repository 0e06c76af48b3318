"""The service applies the isolation analysis to each use of the catalog."""

import pytest

from offramp.errors import OfframpError
from tests.support.service import get_error_code, get_noon_days_ago


def test_every_export_is_rejected_once_a_key_is_no_longer_unique(account):
    account.configure_warehouse(get_noon_days_ago(1))
    # The primary key of apps does not extend to a table that inherits from it.
    account.database.execute_sql("create table archived_apps () inherits (apps)")
    try:
        assert get_error_code(account.send_request("GET", "/full.zip"))[1] == "CATALOG_INVALID"
        assert account.wait_for_job(account.start_job())["error"]["code"] == "CATALOG_INVALID"
        assert account.wait_for_run(account.start_run())["error"]["code"] == "CATALOG_INVALID"
    finally:
        account.database.execute_sql("drop table archived_apps")


def test_no_mail_goes_to_the_addresses_of_an_unsafe_admins_query(in_process, account, monkeypatch):
    catalog = in_process.context.catalog
    query = "select t.name from tenants t join tenants own on own.plan = t.plan where own.id = :account"
    section = catalog.account.model_copy(update={"admins": query})
    monkeypatch.setattr(in_process.context, "catalog", catalog.model_copy(update={"account": section}))
    with pytest.raises(OfframpError, match="plan is not unique in tenants"):
        in_process.context.accounts.list_admin_addresses(account.id)
