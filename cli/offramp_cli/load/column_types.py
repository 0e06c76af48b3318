"""A type in the target database, and the conversion of exported values to text that it accepts."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo, available_timezones

from offramp_cli.load.manifest import build_manifest_error

_UTC_TIMESTAMP = re.compile(r"(\d{4,6})(-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?\+00:00( BC)?")
_CALENDAR_CYCLE_YEARS = 400


@dataclass(frozen=True)
class ColumnType:
    sql: str
    fallback: "ColumnType | None" = None  # to try if a value does not fit
    convert: Callable[[str], str] | None = None  # raises ValueError for a value that does not fit
    convert_pattern: str | None = None  # if set, `convert` leaves a value without a match of this regex unchanged
    takes_json: bool = False  # whether an exported value is JSON text
    is_substitute: bool = False  # whether it is reported, because it is not the source type's equivalent
    text_structure: str | None = None  # of a list or struct in DuckDB: the same type with VARCHAR for each scalar

    def convert_item(self, json_text: str) -> str:
        """Convert an array's element or a composite's member, which must not be null."""
        text = json.loads(json_text) if json_text.startswith('"') and not self.takes_json else json_text
        return self.convert(text) if self.convert else text

    def add_conversion(self, convert: Callable[[str], str], pattern: str | None = None) -> "ColumnType":
        """Return this type with `convert` after its own conversion. `pattern` is as `convert_pattern`."""
        if (first_convert := self.convert) is None:
            return replace(self, convert=convert, convert_pattern=pattern)
        pattern = pattern and self.convert_pattern and f"{self.convert_pattern}|{pattern}"
        return replace(self, convert=lambda text: convert(first_convert(text)), convert_pattern=pattern)

    def reject_values(self, pattern: str) -> "ColumnType":
        """Return this type without the values that match `pattern`, which the target would change without an error."""
        regex = re.compile(pattern)

        def validate_value(text: str) -> str:
            if regex.search(text):
                raise ValueError(f"{self.sql} cannot hold a value that matches {pattern}.")
            return text

        return self.add_conversion(validate_value, pattern)

    def limit_scale(self, scale: int) -> "ColumnType":
        """Reject the values with more than `scale` decimals, as when a column was widened during the export."""
        # 1,000 is the largest repetition count of RE2, and the largest scale of numeric.
        return self.reject_values(rf"\.\d{{{min(max(scale, 0), 1000)}}}\d")

    def convert_to_local_time(self, time_zone: ZoneInfo | None) -> "ColumnType":
        """Convert each timestamp in a value from UTC to `time_zone`, if there is one."""
        if time_zone is None:
            return self
        return self.add_conversion(partial(_UTC_TIMESTAMP.sub, partial(_format_local_time, time_zone)))


def find_time_zone(name: str) -> ZoneInfo | None:
    """Return the zone `name`, or None for UTC, which needs no conversion."""
    if name == "UTC":
        return None
    # PostgreSQL ignores the case of a zone's name.
    for key in available_timezones():
        if key.lower() == name.lower():
            return ZoneInfo(key)
    raise build_manifest_error(f"this machine does not know its timezone, {name[:100]!r}. Install or update tzdata")


def _format_local_time(time_zone: ZoneInfo, match: re.Match[str]) -> str:
    year = 1 - int(match[1]) if match[4] else int(match[1])
    # datetime ends at the years 1 and 9999. Far from the present, the calendar and a zone's rules repeat in cycles.
    nearest_year = min(max(year, 1000), 9000)
    shift = (year - nearest_year) // _CALENDAR_CYCLE_YEARS * _CALENDAR_CYCLE_YEARS
    local_time = datetime.fromisoformat(f"{year - shift:04}{match[2]}+00:00").astimezone(time_zone)
    year, text = local_time.year + shift, local_time.isoformat()[4:19] + (match[3] or "")
    return f"{year:04}{text}" if year > 0 else f"{1 - year:04}{text} BC"
