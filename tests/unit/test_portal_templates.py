"""Renders the portal in each account and export state.

mypy does not check templates, and a misspelled attribute fails only in a branch that is rendered.
"""

import re
from datetime import date

import pytest
from jinja2 import is_undefined
from jinja2.compiler import CodeGenerator

from offramp_functions.portal import responses
from offramp_functions.portal.filters import format_days
from tests.support.portal_client import extract_text
from tests.support.portal_states import PAGE_STATES, SERVER_FAILURE


@pytest.mark.parametrize("state", PAGE_STATES.values(), ids=PAGE_STATES)
def test_page_renders(render_portal_state, state):
    response = render_portal_state(state)

    assert response.status_code == (state.error.code.status if state.error else state.form_result.status)
    assert state.expected_text in extract_text(response.body)
    assert SERVER_FAILURE.message not in response.body


def test_page_of_a_product_without_events_does_not_mention_them(render_portal_state):
    states = [state for state in PAGE_STATES.values() if not state.warehouse.has_events]
    assert states
    for state in states:
        assert re.findall(r"(?i)event|erasure|start day", extract_text(render_portal_state(state).body)) == []


@pytest.mark.parametrize(
    ("days_of_month", "expected_text"),
    [
        ([1], "1 Mar 2026"),
        ([1, 2, 3], "1 Mar to 3 Mar 2026"),
        ([1, 17], "1 Mar 2026 and 17 Mar 2026"),
        ([1, 3, 5, 7, 8], "5 separate days, the latest 8 Mar 2026"),
    ],
)
def test_only_consecutive_days_form_a_range(days_of_month, expected_text):
    assert format_days([date(2026, 3, day) for day in days_of_month]) == expected_text


def test_page_states_read_every_attribute_in_the_templates(render_portal_state, monkeypatch):
    """Fails for a new template branch until PAGE_STATES has a state that renders it."""
    compiled_locations, read_locations = set(), set()

    class RecordingCodeGenerator(CodeGenerator):
        def visit_Getattr(self, node, frame):
            location = f"{self.name}:{node.lineno}: .{node.attr}"
            compiled_locations.add(location)
            self.write(f"environment.record_read({location!r}, ")
            super().visit_Getattr(node, frame)
            self.write(")")

    def record_read(location, value):
        assert not is_undefined(value), f"{location} is undefined"
        read_locations.add(location)
        return value

    environment = responses._get_template_environment().overlay()
    environment.code_generator_class = RecordingCodeGenerator
    environment.record_read = record_read
    monkeypatch.setattr(responses, "_get_template_environment", lambda: environment)
    for template_name in environment.list_templates(extensions=["html"]):
        environment.get_template(template_name)

    for state in PAGE_STATES.values():
        render_portal_state(state)

    assert read_locations
    assert sorted(compiled_locations - read_locations) == []
