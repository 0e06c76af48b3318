"""An HTTP client for the portal, and functions that inspect its HTML."""

import html
import re

from tests.support.service import assert_success


class PortalClient:
    """Opens a session for `actor` and submits forms, like a browser without JavaScript."""

    def __init__(self, http, tenant, actor):
        self.http = http
        body = {"returnUrl": "https://app.example/settings"}
        link = assert_success(tenant.send_request("POST", "/portal-links", actor=actor, json=body))
        self.first_page = http.get(link["url"], follow_redirects=True).raise_for_status().text
        self.form_token = re.search(r'data-token="(\w+)"', self.first_page)[1]

    def get_page(self, **query):
        return self.http.get("/portal", params=query)

    def post_form(self, path, **fields):
        """Return the page that the form redirects to, or the redirect to a download."""
        response = self.http.post(f"/portal{path}", data={"token": self.form_token, **fields})
        is_page_redirect = response.headers.get("location", "").startswith("/portal")
        return self.http.get(response.headers["location"]) if is_page_redirect else response


def extract_text(page_html):
    """Return the text of the <main> element, including collapsed sections."""
    main_html = re.search(r"<main.*</main>", page_html, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main_html)).split())


def find_form_actions(page_html):
    """Return the paths, relative to /portal, that the page's forms and buttons submit to."""
    return set(re.findall(r'action="/portal([^"?]*)', page_html))
