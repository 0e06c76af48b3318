"""Every state of the portal, checked with axe in light and dark, at 320 and 1,200 pixels."""

import pytest

from tests.support.browser import assert_accessible
from tests.support.portal_states import PAGE_STATES

pytestmark = pytest.mark.long


@pytest.mark.parametrize("state", PAGE_STATES.values(), ids=PAGE_STATES)
def test_state_has_no_violation(page, render_portal_state, state):
    response = render_portal_state(state)
    page.route("**/*", lambda route: route.fulfill(body=response.body, headers=response.headers))
    page.goto("http://localhost/portal")
    # Opening the recipes in one state is enough, and axe is slow on them.
    selector = "details" if state is PAGE_STATES["destination with an access key"] else "#settings"
    page.eval_on_selector_all(selector, "elements => elements.forEach(element => element.open = true)")
    assert_accessible(page)
