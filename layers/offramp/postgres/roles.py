"""The attributes of the export's database role."""

from dataclasses import dataclass

from offramp.postgres.session import Session

# Secrets Manager's alternating-users rotation switches between NAME and NAME_clone.
CLONE_SUFFIX = "_clone"
_ROLES_QUERY = f"""
select rolname, rolsuper, rolbypassrls, nullif(rolconnlimit, -1) from pg_roles
where session_user in (rolname, rolname || '{CLONE_SUFFIX}') or rolname = session_user || '{CLONE_SUFFIX}'
order by rolname
"""


@dataclass(frozen=True)
class Role:
    name: str
    is_superuser: bool
    bypasses_row_security: bool
    connection_limit: int | None


def query_roles(session: Session) -> list[Role]:
    """Return the role of `session` and, if it exists, the one that the secret names after its next rotation."""
    return [Role(*row) for row in session.query_metadata(_ROLES_QUERY, "Reading the role")]
