"""The example product's uploaded files: the creatives of its ads."""

import hashlib
from collections.abc import Callable

import psycopg

BUCKET = "acme-uploads"
# Users choose these names, so they repeat, and one is not a valid file name on Windows.
_FILE_NAMES = ("banner.svg", "Frühling 2026.svg", "banner.svg", "story 9:16.svg")
_CREATIVES_PER_ACCOUNT = 12


def add_uploads(dsn: str, put_object: Callable[[str, bytes], object]) -> None:
    """Add creatives to a loaded example, as a superuser, and pass the key and content of each to `put_object`."""
    with psycopg.connect(dsn) as connection:
        ads = connection.execute(
            "select tenant_id, (array_agg(a.id order by a.id))[:%s] from ads a "
            "join ad_groups g on g.id = a.ad_group_id join campaigns c on c.id = g.campaign_id "
            "join channels h on h.id = c.channel_id group by tenant_id",
            [_CREATIVES_PER_ACCOUNT],
        ).fetchall()
        for tenant_id, ad_ids in ads:
            for index, ad_id in enumerate(ad_ids):
                key = hashlib.sha256(f"creative {ad_id}".encode()).hexdigest()[:24]
                file_name = _FILE_NAMES[index % len(_FILE_NAMES)]
                connection.execute("insert into ad_creatives values (%s, %s, %s, %s)", [ad_id, ad_id, file_name, key])
                put_object(f"creatives/{tenant_id}/{key}", _render_banner(f"{tenant_id}, ad {ad_id}", color=key[:6]))


def _render_banner(text: str, color: str) -> bytes:
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="320" height="100">'
        f'<rect width="320" height="100" fill="#{color}"/><text x="16" y="56" font-size="20">{text}</text></svg>\n'
    ).encode()
