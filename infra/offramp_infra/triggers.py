"""The EventBridge rules that start the scheduled workflows and the reconciler, and keep the API's functions active."""

from collections.abc import Sequence

from aws_cdk import Duration
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from offramp.common.deployment import DAILY_RUN_HOUR_UTC, HOURLY_SLOT_MINUTES
from offramp_infra.api import FUNCTION_NAMES_BY_ROUTE
from offramp_infra.functions import Functions
from offramp_infra.workflows import Workflows

_MAX_TARGETS_PER_RULE = 5  # a limit of EventBridge


class Triggers(Construct):
    def __init__(self, scope: Construct, id: str, *, workflows: Workflows, functions: Functions) -> None:
        super().__init__(scope, id)
        reconciler = functions["reconciler"]
        self.daily = events.Rule(
            self,
            "Daily",
            description="Starts the day's warehouse runs.",
            schedule=events.Schedule.cron(hour=str(DAILY_RUN_HOUR_UTC), minute="2"),
            targets=[targets.SfnStateMachine(workflows.daily)],
        )
        self.hourly = events.Rule(
            self,
            "Hourly",
            description="Starts the hourly warehouse runs of the accounts whose slot begins.",
            # Minute 3 follows the daily trigger, so an account in the first slot does not get two runs at once.
            schedule=events.Schedule.cron(minute=f"3/{HOURLY_SLOT_MINUTES}"),
            targets=[targets.SfnStateMachine(workflows.hourly)],
        )
        events.Rule(
            self,
            "Reconcile",
            description="Fails stuck jobs and runs, and deletes expired files.",
            schedule=events.Schedule.rate(Duration.minutes(5)),
            targets=[targets.LambdaFunction(reconciler)],
        )
        events.Rule(
            self,
            "WorkflowStopped",
            description="An aborted or timed-out workflow runs no Catch, so the reconciler releases its lock.",
            event_pattern=events.EventPattern(
                source=["aws.states"],
                detail_type=["Step Functions Execution Status Change"],
                detail={
                    "status": ["TIMED_OUT", "ABORTED"],
                    "stateMachineArn": [workflows.full.state_machine_arn, workflows.warehouse.state_machine_arn],
                },
            ),
            targets=[targets.LambdaFunction(reconciler)],
        )
        # The workflows' functions need no keep-alive event: a step is retried until its function is active again.
        create_keep_alive_rules(self, [functions[name] for name in sorted(set(FUNCTION_NAMES_BY_ROUTE.values()))])


def create_keep_alive_rules(scope: Construct, functions: Sequence[lambda_.IFunction]) -> None:
    for index, start in enumerate(range(0, len(functions), _MAX_TARGETS_PER_RULE)):
        events.Rule(
            scope,
            f"Ping{index + 1}" if index else "Ping",
            description="A function in a VPC becomes inactive after 14 idle days, and its next invocation fails.",
            schedule=events.Schedule.rate(Duration.days(1)),
            targets=[targets.LambdaFunction(function) for function in functions[start : start + _MAX_TARGETS_PER_RULE]],
        )
