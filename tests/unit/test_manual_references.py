"""The links, commands, options and settings that the manual names exist."""

import re

import pytest
import typer.main

from offramp_cli.main import app
from offramp_infra.settings import Settings
from tests.support.manual import DOCS_DIRECTORY, read_page

PROJECT_ROOT = DOCS_DIRECTORY.parent
MANUAL_PATHS = [PROJECT_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]


def read_prose(path):
    return re.sub(r"(?ms)^```.*?^```$", "", path.read_text("utf-8"))


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of `path`."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(path))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_options_by_command(command, name="offramp"):
    if subcommands := getattr(command, "commands", None):
        return {
            full_name: options
            for subcommand_name, subcommand in subcommands.items()
            for full_name, options in list_options_by_command(subcommand, f"{name} {subcommand_name}").items()
        }
    visible_parameters = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
    return {name: {option for parameter in visible_parameters for option in parameter.opts if option.startswith("--")}}


@pytest.fixture(scope="module")
def options_by_command():
    return list_options_by_command(typer.main.get_command(app))


def test_every_relative_link_has_a_target():
    broken_links = []
    for path in [*MANUAL_PATHS, PROJECT_ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(path)):
            file_name, _, anchor = link.partition("#")
            target = path.parent / (file_name or path.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{path.name}: {link}")
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = MANUAL_PATHS[0].read_text("utf-8")
    assert [path.name for path in MANUAL_PATHS[1:] if f"(docs/{path.name})" not in readme] == []


def test_documented_command_lines_have_only_existing_options(options_by_command):
    invalid_lines = []
    for path in MANUAL_PATHS:
        for name, arguments in re.findall(r"\b(offramp(?: [a-z]+)+) +(--[^`|#\n]*)", path.read_text("utf-8")):
            command = next((command for command in options_by_command if f"{name} ".startswith(f"{command} ")), None)
            if not command or not set(re.findall(r"--[a-z-]+", arguments)) <= options_by_command[command]:
                invalid_lines.append(f"{path.name}: {name} {arguments}")
    assert invalid_lines == []


def test_every_option_is_on_a_page_that_names_its_command(options_by_command):
    pages = [path.read_text("utf-8") for path in MANUAL_PATHS]
    undocumented_options = [
        f"{command} {option}"
        for command, options in options_by_command.items()
        for option in options
        if not any(command in page and option in page for page in pages)
    ]
    assert undocumented_options == []


def test_settings_table_lists_exactly_the_settings():
    table = re.search(r"(?s)\| Key \| Value \| Default \|\n(.*?)\n\n", read_page("deploying.md"))[1]
    documented_keys = {key for row in table.splitlines() for key in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert documented_keys == {field.alias for field in Settings.model_fields.values()}
