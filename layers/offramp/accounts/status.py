"""What an account's plan, data region and closure allow."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from offramp.catalog.model import Catalog, is_plan_listed
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import Account

CLOSURE_GRACE_PERIOD = timedelta(days=30)
MAX_ACCESS_AFTER_CLOSURE = timedelta(days=365)


@dataclass(frozen=True)
class AccountStatus:
    """An account at the time `now`. Each `*_access_error` is the error that denies that access, or None."""

    account: Account
    catalog: Catalog
    data_region: str
    now: datetime
    storage_id: str | None = None  # by default the account's id
    access_until: datetime | None = None  # the host's extension of CLOSURE_GRACE_PERIOD
    catalog_closed_at: datetime | None = None  # `account.closed_at` is the earlier of this and the stored time

    @property
    def is_closed(self) -> bool:
        return self.account.closed_at is not None and self.account.closed_at <= self.now

    @property
    def access_ends_at(self) -> datetime | None:
        if (closed_at := self.account.closed_at) is None:
            return None
        # The closing time can change after `access_until` was validated against it.
        extension = self.access_until - closed_at if self.access_until else CLOSURE_GRACE_PERIOD
        return closed_at + min(max(extension, CLOSURE_GRACE_PERIOD), MAX_ACCESS_AFTER_CLOSURE)

    def limit_to_access(self, expires_at: datetime) -> datetime:
        """Return when a key or file that expires at `expires_at` stops working, which a closure can bring forward."""
        return min(expires_at, self.access_ends_at or expires_at)

    @property
    def service_access_error(self) -> OfframpError | None:
        if not self.account.exists:
            return self.account.not_found_error
        account_region = (self.account.region or "").strip()
        if self.catalog.account.region and account_region.casefold() != self.data_region.casefold():
            return OfframpError(
                Code.WRONG_REGION,
                f"This address serves the data region {self.data_region}, "
                f"and the account's is {account_region or 'not set'}. Use that region's address.",
            )
        return None

    @property
    def data_access_error(self) -> OfframpError | None:
        if error := self.service_access_error:
            return error
        if self.access_ends_at and self.access_ends_at <= self.now:
            end_day = self.access_ends_at.astimezone(UTC).date()
            return OfframpError(
                Code.ACCOUNT_CLOSED,
                f"The account is closed, and access to its data ended on {end_day}. "
                f"Ask {self.catalog.product.display_name}'s support.",
            )
        return None

    @property
    def warehouse_access_error(self) -> OfframpError | None:
        if error := self.service_access_error:
            return error
        if self.is_closed:
            return OfframpError(Code.ACCOUNT_CLOSED, "The account is closed, so nothing more is exported.")
        if not self.catalog.has_warehouse_export:
            return OfframpError(Code.PLAN_EXCLUDED, f"{self.catalog.product.display_name} has no warehouse export.")
        if (plans := self.catalog.warehouse_plans) is not None and not is_plan_listed(self.account.plan, plans):
            return OfframpError(
                Code.PLAN_EXCLUDED,
                f"The account's plan has no warehouse export. These have it: {', '.join(plans)}.",
            )
        return None

    @property
    def allows_hourly_runs(self) -> bool:
        return is_plan_listed(self.account.plan, self.catalog.warehouse.hourly_plans)


def raise_if_error(error: OfframpError | None) -> None:
    if error:
        raise error
