"""The Step Functions state machines that run the exports."""

from offramp.aws.clients import AwsClients
from offramp.aws.errors import AwsError, translate_aws_errors


class StateMachines:
    """`arns` maps each workflow's name to the ARN of its state machine."""

    def __init__(self, clients: AwsClients, arns: dict[str, str]) -> None:
        self._clients = clients
        self.arns = arns

    def start_execution(self, workflow: str, name: str, input_json: str) -> None:
        """Start the execution `name` of `workflow`, unless it already exists."""
        try:
            with translate_aws_errors("StartExecution"):
                self._clients.stepfunctions.start_execution(
                    stateMachineArn=self.arns[workflow], name=name, input=input_json
                )
        except AwsError as error:
            if error.code != "ExecutionAlreadyExists":
                raise

    def get_execution_status(self, workflow: str, name: str) -> str | None:
        """Return the status of the execution `name`, such as "RUNNING", or None if it does not exist."""
        execution_arn = f"{self.arns[workflow].replace(':stateMachine:', ':execution:')}:{name}"
        try:
            with translate_aws_errors("DescribeExecution"):
                return self._clients.stepfunctions.describe_execution(executionArn=execution_arn)["status"]
        except AwsError as error:
            if error.code != "ExecutionDoesNotExist":
                raise
            return None
