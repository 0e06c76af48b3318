"""Portal links and sessions: authentication, expiry, and protection against other sites."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest

from offramp.aws.settings import Settings
from offramp.common.clock import utc_now
from offramp.context import ServiceContext
from offramp_cli.example import CATALOG
from offramp_cli.local.stack import Actor
from offramp_functions import bootstrap, portal
from tests.support.portal_client import extract_text


def create_link(tenant):
    return tenant.call_api("POST", "/portal-links")["url"]


def test_link_is_single_use_under_concurrent_requests(tenant):
    link = create_link(tenant)
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda _: httpx.get(link, trust_env=False, timeout=60), range(2)))
    responses.append(httpx.get(link, trust_env=False))
    assert sorted(response.status_code for response in responses) == [303, 401, 401]
    expected_text = "This link has expired or was already used. Open Data export from Acme again."
    assert expected_text in extract_text(responses[-1].text)
    assert "set-cookie" not in responses[-1].headers


def test_link_requires_an_authorized_user_and_a_valid_return_url(stack, tenant):
    for actor in (Actor(role="member"), Actor(kind="api_token", permissions=("data.export",)), Actor(kind="host")):
        assert stack.manage("POST", tenant.id, "/portal-links", actor=actor).status_code == 403
    assert stack.manage("POST", "airline", "/portal-links").json()["error"]["code"] == "WRONG_REGION"
    assert (
        stack.manage("POST", tenant.id, "/portal-links", json={"returnUrl": "javascript:alert(1)"}).status_code == 400
    )


def test_page_requires_a_valid_session_cookie(stack, tenant):
    unused_link_token = create_link(tenant).partition("link=")[2]
    for cookie in (
        "",
        "offramp=",
        "offramp=x.y",
        f"offramp=a.{'0' * 64}",
        f"offramp=__8.{'0' * 64}",
        f"offramp={unused_link_token}",
    ):
        assert httpx.get(f"{stack.url}/portal", headers={"Cookie": cookie}, trust_env=False).status_code == 401


def test_form_requires_the_token_of_the_same_session(tenant, open_portal):
    client, other_client = open_portal(tenant), open_portal(tenant)
    for path in ("/keys", "/full.zip"):
        for token in ("", "é", other_client.form_token):
            assert client.post_form(path, token=token, name="x", validDays="7").status_code == 403
    assert tenant.call_api("GET", "/audit-log")["entries"] == []


@pytest.mark.parametrize("path", ["/portal-links", ""], ids=["ending the sessions", "deleting the account"])
def test_host_can_invalidate_all_sessions_and_links(tenant, open_portal, path):
    client, link = open_portal(tenant), create_link(tenant)
    tenant.call_api("DELETE", path)
    assert (client.get_page().status_code, client.http.get(link).status_code) == (401, 401)


def test_page_allows_no_external_resources(tenant, open_portal):
    response = open_portal(tenant).get_page()
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert (response.headers["cache-control"], response.headers["referrer-policy"]) == ("no-store", "no-referrer")
    assert re.findall(r'(?:src|href)="(\w+://[^"]*)"', response.text) == ["https://app.example/settings"] * 2


class TestDeployedHandler:
    """The handler in this process, with an HTTPS URL, an adjustable clock, and events in API Gateway's format."""

    @pytest.fixture(autouse=True)
    def deployed_context(self, stack, monkeypatch):
        self.clock_offset = timedelta()
        for name, value in {**stack.settings, **stack.emulator.environment}.items():
            monkeypatch.setenv(name, value)
        overrides = {"config_directory": CATALOG.parent, "public_url": "https://export.example"}

        def create_context(settings):
            return ServiceContext(Settings(**dict(settings) | overrides), lambda: utc_now() + self.clock_offset)

        monkeypatch.setattr(bootstrap, "ServiceContext", create_context)
        bootstrap.get_service_context.cache_clear()
        yield
        bootstrap.get_service_context.cache_clear()

    def get_path(self, path, cookies=(), **query):
        request_context = {"http": {"method": "GET"}, "stage": "$default"}
        event = {
            "rawPath": path,
            "requestContext": request_context,
            "cookies": list(cookies),
            "queryStringParameters": query,
        }
        return portal.handler({"version": "2.0", "headers": {}, **event}, None)

    def open_session(self, tenant):
        return self.get_path("/portal/enter", link=create_link(tenant).partition("link=")[2])

    def test_link_expires_after_five_minutes(self, tenant):
        self.clock_offset = timedelta(minutes=6)
        assert self.open_session(tenant)["statusCode"] == 401

    def test_cookie_is_secure_and_expires_after_an_hour(self, tenant):
        cookie, _ = self.open_session(tenant)["cookies"]
        pair, *attributes = cookie.split("; ")
        assert pair.startswith("__Host-")
        assert set(attributes) == {"Path=/", "HttpOnly", "Secure", "SameSite=Lax"}
        self.clock_offset = timedelta(minutes=55)
        assert self.get_path("/portal", ["other=1", pair])["statusCode"] == 200
        self.clock_offset = timedelta(minutes=61)
        response = self.get_path("/portal", [pair])
        assert (response["statusCode"], "Your session has ended." in response["body"]) == (401, True)
