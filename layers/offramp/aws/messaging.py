"""Outgoing messages: events to EventBridge, and mail through SES."""

from datetime import datetime

from offramp.aws.clients import AwsClients
from offramp.aws.errors import AwsError, translate_aws_errors

_EVENT_SOURCE = "offramp"
_DEFAULT_EVENT_BUS = "default"  # exists in every account, and cannot be deleted


class EventPublisher:
    """`event_bus` is the bus's ARN, because a name addresses only a bus in the stack's own AWS account."""

    def __init__(self, clients: AwsClients, event_bus: str) -> None:
        self._clients = clients
        self._event_bus = event_bus

    def publish_event(
        self, detail_type: str, detail_json: str, timestamp: datetime, source: str = _EVENT_SOURCE
    ) -> None:
        """Raises AwsError unless the bus exists and has accepted the event."""
        self.require_event_bus()
        with translate_aws_errors("PutEvents"):
            response = self._clients.events.put_events(
                Entries=[
                    {
                        "EventBusName": self._event_bus,
                        "Source": source,
                        "DetailType": detail_type,
                        "Time": timestamp,
                        "Detail": detail_json,
                    }
                ]
            )
        # EventBridge rejects an entry in a successful response.
        if response.get("FailedEntryCount"):
            raise AwsError(response["Entries"][0].get("ErrorCode"), "PutEvents")

    def require_event_bus(self) -> bool:
        """Raise AwsError if the bus does not exist: PutEvents would report success, and drop the event.

        Returns False if the bus's policy does not allow this test.
        """
        if self._event_bus.split(":event-bus/")[-1] == _DEFAULT_EVENT_BUS:
            return True
        try:
            with translate_aws_errors("DescribeEventBus"):
                self._clients.events.describe_event_bus(Name=self._event_bus)
        except AwsError as error:
            # The policy of a bus in another account often allows only PutEvents.
            if error.code != "AccessDeniedException":
                raise
            return False
        return True


class MailSender:
    def __init__(self, clients: AwsClients, sender_address: str) -> None:
        self._clients = clients
        self._sender_address = sender_address

    def send_email(self, recipient: str, subject: str, body: str) -> None:
        with translate_aws_errors("SendEmail"):
            self._clients.ses.send_email(
                Source=self._sender_address,
                Destination={"ToAddresses": [recipient]},
                Message={
                    "Subject": {"Data": subject, "Charset": "UTF-8"},
                    "Body": {"Text": {"Data": body, "Charset": "UTF-8"}},
                },
            )
