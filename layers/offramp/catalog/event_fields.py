"""The fields of an event in the warehouse export."""

from enum import Enum, auto


class EventFieldType(Enum):
    STRING = auto()
    MILLISECONDS = auto()
    INTEGER = auto()
    NUMBER = auto()
    NESTED = auto()


def _build_string_fields(names: str) -> dict[str, EventFieldType]:
    return dict.fromkeys(names.split(), EventFieldType.STRING)


EVENT_FIELDS: dict[str, EventFieldType] = {
    **_build_string_fields("app_id id"),
    "ts": EventFieldType.MILLISECONDS,
    **_build_string_fields("type name visitor_id user_id session_id path url title referrer referrer_domain"),
    **_build_string_fields("utm_source utm_medium utm_campaign utm_term utm_content country region city"),
    **_build_string_fields("platform device_type os browser app_version"),
    "screen_w": EventFieldType.INTEGER,
    "screen_h": EventFieldType.INTEGER,
    "locale": EventFieldType.STRING,
    "value": EventFieldType.NUMBER,
    "a11y": EventFieldType.NESTED,
    "properties": EventFieldType.NESTED,
    "received_at": EventFieldType.MILLISECONDS,
}
REQUIRED_FIELDS = ("app_id", "id", "ts", "received_at")
