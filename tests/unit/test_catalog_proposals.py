import tomllib

import pytest

from offramp.errors import OfframpError
from offramp_cli.catalog_draft.proposals import accept_proposal, find_table_proposal, list_proposals, remove_proposal

CATALOG_TEXT = """\
[account]
key = "slug"

# # Is created_at immutable?
# identity = "created_at"

[review]
users = "Holds people."
avatars = "Belongs to users."
flags = "No owner."

[tables.accounts]  # mine
where = "slug = :account"

# # A heading
# followed by prose.

# # Holds people.
# [tables.users]
# # Evidence.
# where = "account_slug = :account"

# # Belongs to users.
# [tables.avatars]
# via = "user_id -> users"

# # No owner.
# [tables.flags]
# where = "fill_this_in = :account"
"""


def test_proposals_are_listed_in_file_order():
    assert [
        (proposal.key, proposal.is_complete, proposal.required_tables) for proposal in list_proposals(CATALOG_TEXT)
    ] == [
        (("account", "identity"), True, ()),
        (("tables", "users"), True, ()),
        (("tables", "avatars"), True, ("users",)),
        (("tables", "flags"), False, ()),
    ]


def test_accepted_proposals_are_uncommented_and_leave_the_review_section():
    text = CATALOG_TEXT
    *complete_proposals, incomplete_proposal = list_proposals(text)
    for proposal in complete_proposals:
        text = accept_proposal(text, proposal)
    text = remove_proposal(text, incomplete_proposal)
    catalog = tomllib.loads(text)
    assert catalog["account"] == {"key": "slug", "identity": "created_at"}
    assert (list(catalog["tables"]), list(catalog["review"])) == (["accounts", "users", "avatars"], ["flags"])
    assert list_proposals(text) == []
    assert "# mine\n" in text
    assert "\n# Evidence.\n" in text


@pytest.mark.parametrize(("table_name", "expected_message"), [("flags", "incomplete"), ("Avatars", "needs users")])
def test_unusable_proposal_is_not_accepted(table_name, expected_message):
    with pytest.raises(OfframpError, match=expected_message):
        accept_proposal(CATALOG_TEXT, find_table_proposal(CATALOG_TEXT, table_name))
