"""The time zone of timestamps without a zone."""

import re

from offramp.catalog.model import is_time_zone_name
from offramp.catalog.quoting import quote_literal
from offramp.errors import Code, OfframpError
from offramp.postgres.errors import InvalidValueError
from offramp.postgres.session import Session, build_database_setting_query

UTC_NAME = "UTC"
AMBIGUITY_PREFIX = "database.timezone: is required"

_UTC_ALIAS = re.compile(r"(Etc/)?((UTC|UCT|GMT)([+-]?0+)?|Universal|Zulu|Greenwich)|<\+00>-00", re.IGNORECASE)
# `source` is that of the value to which the first set_config resets. A value from the role or the client hides the
# server's, which an ordinary role cannot read. initdb gives log_timezone the same value, so that one is used instead.
_TIME_ZONE_QUERY = f"""
select coalesce(({build_database_setting_query("TimeZone")}), (
    select case when source in ('user', 'database user', 'client') then current_setting('log_timezone') else setting end
    from pg_settings where name = 'TimeZone'))
from (select set_config('timezone', null, true) offset 0) reset
"""


def query_database_time_zone(session: Session) -> str:
    """Return the database's own TimeZone, not the role's or the client's. Every alias of UTC becomes `UTC_NAME`."""
    [(name,)] = session.query_metadata(_TIME_ZONE_QUERY)
    return _normalize_name(name)


def resolve_time_zone(session: Session, configured_name: str | None, subject: str) -> str:
    """Return the zone of `subject`, a timestamp without one. `configured_name` is the catalog's database.timezone."""
    if configured_name:
        return validate_time_zone(session, configured_name)
    if (database_zone := query_database_time_zone(session)) == UTC_NAME:
        return UTC_NAME
    suggested_zone = database_zone if is_time_zone_name(database_zone) else "Area/City"
    raise OfframpError(
        Code.CATALOG_INVALID,
        f"{AMBIGUITY_PREFIX}, because {subject} has a timestamp without a zone and the database's TimeZone "
        f'is {database_zone}. Under [database] in the catalog, add timezone = "{suggested_zone}" if the product writes '
        'local time, as `default now()` does, or timezone = "UTC" if it writes UTC.',
    )


def validate_time_zone(session: Session, configured_name: str) -> str:
    """Return `configured_name`, or `UTC_NAME` for an alias of UTC. Raises CATALOG_INVALID if the database lacks it."""
    if (name := _normalize_name(configured_name)) != UTC_NAME:
        try:
            session.query_metadata(f"select now() at time zone {quote_literal(name)}")
        except InvalidValueError:
            raise OfframpError(
                Code.CATALOG_INVALID,
                f"database.timezone: the database has no time zone {name}. Use a name from pg_timezone_names.",
            ) from None
    return name


def _normalize_name(name: str) -> str:
    return UTC_NAME if _UTC_ALIAS.fullmatch(name) else name
