"""An account of the product whose host retries each request that gets a 503."""

import hashlib
import json
import random
from dataclasses import dataclass, field

from offramp.common.deployment import HOURLY_SLOT_MINUTES
from offramp.warehouse_export.schedule import get_slot_index
from offramp_cli.local import names
from tests.fault_injection.proxy import ATTACHMENT_BUCKET, CUSTOMER_BUCKET
from tests.support.polling import wait_until
from tests.support.service import Account, assert_success, get_noon_days_ago

_PAGE_SIZE = 100


@dataclass(frozen=True)
class RetryingAccount(Account):
    harness: object = field(repr=False)
    wallet_count: int
    day_count: int
    erasure_times: dict = field(default_factory=dict, repr=False)
    """When the service accepted each erasure report, by visitor id."""
    erasure_start_times: list = field(default_factory=list, repr=False)
    """When the host began to send each of those reports."""
    document_hashes: dict = field(default_factory=dict, repr=False)
    """The SHA-256 of each document's file, or None if the store has no such object, by document id."""

    @property
    def app_id(self):
        return self.id

    def send_request(self, method, path="", **options):
        def try_request():
            response = self.stack.manage(method, self.id, path, **options)
            return response if response.status_code != 503 else None

        return wait_until(try_request)

    def add_documents(self, file_sizes):
        """Add a document for each of `file_sizes`, without an object for None. A file begins with the account's id."""
        for document_id, file_size in enumerate(file_sizes, len(self.document_hashes)):
            self.database.add_document(self.id, document_id)
            self.document_hashes[document_id] = None
            if file_size is not None:
                content = (f"{self.id} ".encode() + random.randbytes(file_size))[:file_size]
                self.stack.client("s3").put_object(
                    Bucket=ATTACHMENT_BUCKET, Key=f"{self.id}/{document_id}", Body=content
                )
                self.document_hashes[document_id] = hashlib.sha256(content).hexdigest()

    def generate_hourly_schedule_time(self):
        """Return a time in the account's slot of an hour for which the hourly trigger has not fired yet."""
        return self.harness.generate_schedule_time().replace(minute=get_slot_index(self.id) * HOURLY_SLOT_MINUTES)

    def build_destination(self, bucket=CUSTOMER_BUCKET):
        return {
            "store": "minio",
            "endpoint": self.harness.proxy.url,
            "bucket": bucket,
            "folder": self.id,
            "region": names.REGION,
            "accessKeyId": names.ACCESS_KEY,
        }

    def configure_delivery(self, bucket=CUSTOMER_BUCKET, table_names=(), **settings):
        """Configure the export of all the account's events and of `table_names` to `bucket`. Return the account."""
        self.configure_warehouse(
            get_noon_days_ago(self.day_count + 1),
            destination=self.build_destination(bucket),
            secretAccessKey=names.SECRET_KEY,
            tables=table_names,
            **settings,
        )
        return self

    def list_jobs(self):
        """Return all jobs, newest first."""
        return self._list_all_pages("/full-jobs", "jobs")

    def list_runs(self):
        """Return all runs, newest first."""
        return self._list_all_pages("/warehouse/runs", "runs")

    def list_deliveries(self):
        """Return the path and content of each file uploaded under the account's prefix, in upload order."""
        prefix = f"{self.id}/"
        return [(key.removeprefix(prefix), body) for key, body in self.harness.deliveries if key.startswith(prefix)]

    def list_delivered_manifests(self):
        return [json.loads(content) for path, content in self.list_deliveries() if path.startswith("runs/")]

    def get_last_table_manifest(self):
        """Return the last delivered manifest that has tables. That of a follow-up run can have none."""
        return [manifest for manifest in self.list_delivered_manifests() if manifest.get("tables")][-1]

    def list_emails(self):
        return [message for message in self.stack.list_sent_mail() if f"{self.id}@example.com" in message["To"]]

    def _list_all_pages(self, path, items_key):
        items, parameters = [], {"limit": _PAGE_SIZE}
        while page := assert_success(self.send_request("GET", path, params=parameters))[items_key]:
            items += page
            if len(page) < _PAGE_SIZE:
                break
            parameters["after"] = page[-1]["id"]
        return items
