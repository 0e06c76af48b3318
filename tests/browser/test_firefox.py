"""The portal's main path in Firefox."""

import hashlib

import pytest

from tests.support.exports import read_direct_download
from tests.support.service import ExportKeyClient, get_error_code

pytestmark = pytest.mark.long


def test_customer_sets_up_delivery_downloads_files_and_revokes_a_key(firefox_tab, tenant, minio):
    tab, customer = firefox_tab, minio.create_customer("s3:PutObject")
    tab.open_url(tenant.call_api("POST", "/portal-links")["url"])
    tab.click_element("[name=delivery][value=bucket]")
    tab.click_element("[name=store][value=minio]")
    tab.send_keys("#bucket", customer.bucket)
    tab.send_keys("#endpoint", customer.endpoint)
    tab.send_keys("#accessKeyId", customer.access_key_id)
    tab.send_keys("#secretAccessKey", customer.secret)
    tab.click_element("button[formaction*=connection-test]")
    tab.wait_for_text("#notice", "The connection works.")
    tab.click_element("#settings button.primary")
    tab.wait_for_text("#warehouse-state", customer.bucket)
    # This input must survive all updates until the key is created.
    tab.send_keys("#name", "Next provider")
    tab.wait_for_text("#runs", "2 files")
    tab.wait_for_text("#warehouse-state .badge", "Active")

    tab.click_element("#runs li a")
    tab.click_element(".files button")
    delivered_content = minio.read_objects(customer.bucket)[tab.get_text(".files code")]
    assert tab.wait_for_download(f"events-{tenant.app_id}-*.gz") == delivered_content

    tab.click_element("#direct")
    export = read_direct_download(tab.wait_for_download("acme-export-????-??-??.zip"))
    assert export.read_json_rows("tenants")[0]["id"] == tenant.id
    tab.wait_for_text("#log", "Full export retrieved")
    tab.click_element("#start-job")
    tab.wait_for_text("#jobs .badge", "Ready")
    tab.click_element("#jobs .part button")
    assert hashlib.sha256(tab.wait_for_download("acme-export-*-001.zip")).hexdigest() in tab.get_text("#jobs")

    tab.click_element("#keys .key-form button")
    tab.wait_for_text("#notice", "Key “Next provider” created.")
    key = ExportKeyClient(tenant.stack, None, tab.get_text(".new-key pre"))
    tab.click_element("#keys li button")
    tab.click_element("dialog:modal button.danger")
    tab.wait_for_text("#keys li .badge", "Revoked")
    assert get_error_code(key.start_job()) == (401, "KEY_REVOKED")
