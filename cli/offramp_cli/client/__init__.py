"""The customer's clients: `pull` downloads a full export, and `sync` mirrors the hosted warehouse export."""

from offramp_cli.client.pull_job import PullListener, pull
from offramp_cli.client.sync_runs import SyncListener, SyncResult, sync

__all__ = ["PullListener", "SyncListener", "SyncResult", "pull", "sync"]
