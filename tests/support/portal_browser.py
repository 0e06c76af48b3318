"""The portal in a browser, behind a proxy on loopback that can add latency.

The proxy also serves the in-process stack, whose jobs and runs advance only when the test drives them.
"""

import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.browser import open_page
from tests.support.in_process import handle_http_request, start_in_process_stack
from tests.support.polling import wait_until
from tests.support.tenants import Tenant

RETURN_URL = "https://app.example/settings"
_HOP_BY_HOP_HEADERS = {"connection", "proxy-connection", "keep-alive", "transfer-encoding"}

# Runs a test that takes `portal` twice.
with_and_without_javascript = pytest.mark.parametrize(
    "has_javascript", [pytest.param(True, id="script"), pytest.param(False, id="no_script", marks=pytest.mark.long)]
)


@dataclass
class Proxy:
    url: str = ""
    latency_seconds: float = 0  # added to each round trip
    is_offline: bool = False


@contextmanager
def run_proxy(allowed_urls):
    """Yield a proxy that forwards requests only to the origins of `allowed_urls`, and to the in-process stack."""
    proxy = Proxy()
    allowed_origins = {httpx.URL(url).netloc for url in allowed_urls}

    def forward_request(request):
        if request.url.netloc == httpx.URL(proxy.url).netloc:
            return handle_http_request(request)
        return client.send(request) if request.url.netloc in allowed_origins else httpx.Response(502)

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if proxy.is_offline:
                return
            headers = [(name, value) for name, value in self.headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS]
            time.sleep(proxy.latency_seconds / 2)
            response = forward_request(httpx.Request(self.command, self.path, headers=headers, content=content))
            time.sleep(proxy.latency_seconds / 2)
            with suppress(ConnectionError):  # The browser has cancelled the request.
                self.send_response_only(response.status_code)
                for name, value in response.headers.multi_items():
                    if name not in _HOP_BY_HOP_HEADERS:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with (
        httpx.Client(trust_env=False, timeout=60) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server,
    ):
        proxy.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            server.shutdown()


@dataclass
class Portal:
    """A browser tab, and the account whose portal it opens."""

    page: object
    tenant: Tenant
    has_javascript: bool = True
    downloads: list = field(default_factory=list)

    def __post_init__(self):
        self.page.on("download", self._record_download)
        self.page.context.on("page", lambda page: page.on("download", self._record_download))

    def _record_download(self, download):
        self.downloads.append(download)

    @property
    def notice(self):
        return self.page.locator("#notice")

    def open_link(self, **request_options):
        """Navigate to a new portal link, and return the link."""
        link = self.tenant.call_api("POST", "/portal-links", json={"returnUrl": RETURN_URL}, **request_options)["url"]
        self.page.goto(link)
        return link

    def open_tab(self):
        """Return a second tab with the same page and session."""
        page = self.page.context.new_page()
        page.goto(self.page.url)
        return Portal(page, self.tenant, self.has_javascript)

    def get_button(self, name):
        return self.page.get_by_role("button", name=name)

    def click_button(self, name):
        self.get_button(name).first.click()

    def click_dialog_button(self, name):
        self.page.get_by_role("dialog").get_by_role("button", name=name).click()

    def open_settings(self):
        self.page.locator("#settings summary").click()

    def fill_fields(self, texts_by_label):
        for label, text in texts_by_label.items():
            self.page.get_by_label(label, exact=True).fill(text)

    def create_key(self, name):
        self.fill_fields({"Who is it for?": name})
        self.click_button("Create key")
        self.page.get_by_text(f"The key for {name}.").wait_for()

    def refresh_page(self):
        """Reload the page or, with the script, let it update itself as it does when its tab is selected again."""
        if self.has_javascript:
            self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        else:
            self.page.reload()

    def wait_for_downloads(self, download_count):
        def has_downloads():
            self.page.wait_for_timeout(20)  # Playwright delivers events only during a call.
            return len(self.downloads) >= download_count

        wait_until(has_downloads, timeout_seconds=60)
        return self.downloads

    def list_actions(self):
        """Return the actions in the account's audit log, oldest first."""
        return [entry["action"] for entry in self.tenant.get_audit_log()]


@pytest.fixture
def has_javascript():
    return True


@pytest.fixture
def proxy(stack):
    with run_proxy([stack.url, stack.client("s3").meta.endpoint_url]) as proxy:
        yield proxy


@pytest.fixture
def proxied_page(browser, proxy, has_javascript):
    with open_page(browser, proxy={"server": proxy.url}, java_script_enabled=has_javascript) as page:
        yield page


@pytest.fixture
def served_in_process(stack, stack_database, proxy):
    """An in-process stack whose portal links lead to `proxy`."""
    dsn, catalog = stack_database.reader_dsn, stack_database.catalog
    with start_in_process_stack(stack, dsn, catalog, public_url=proxy.url) as in_process:
        yield in_process


@pytest.fixture
def portal(served_in_process, stack_database, proxied_page, has_javascript):
    """A `Portal` on the in-process stack. It cannot build a direct download, which needs the main thread."""
    return Portal(proxied_page, Tenant.create_with_events(served_in_process, stack_database), has_javascript)


@pytest.fixture
def deployed_portal(tenant, proxied_page, has_javascript):
    """A `Portal` on the shared stack, whose functions run concurrently."""
    return Portal(proxied_page, tenant, has_javascript)
