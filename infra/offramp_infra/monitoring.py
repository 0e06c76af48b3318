"""The alarms and the dashboard."""

from typing import get_args

from aws_cdk import Duration
from aws_cdk import aws_apigatewayv2 as apigw
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_sns as sns
from aws_cdk.aws_cloudwatch_actions import SnsAction
from constructs import Construct

from offramp.common.deployment import MetricName
from offramp_infra.function_specs import FUNCTION_SPECS
from offramp_infra.functions import Functions
from offramp_infra.workflows import Workflows

METRICS_NAMESPACE = "Offramp"
_ALARM_DESCRIPTIONS: dict[MetricName, str] = {
    "JobsFailed": "A full export failed. Search the functions' logs for its error code.",
    "RunsFailed": "A warehouse run failed. The next run covers the same days; the account's settings show the cause.",
    "RunsLate": "An account's warehouse run is overdue. Check the daily and hourly workflows and the connection cap.",
    "RechecksOverdue": "An account's history was last re-checked 30 days ago. "
    "Raise recheckEventsPerDay, or fix the cause of that account's failed runs.",
    "ErasuresUndelivered": "An erasure notice is overdue. Fix the cause of that account's failed warehouse runs.",
    "CatalogDrift": "The catalog does not classify some tables or columns. Run `offramp catalog check`.",
    "AccountsReassigned": "Several account ids have changed owner. Check that account.identity is immutable.",
}
# A single id that passes to another customer is normal.
_ALARM_THRESHOLDS: dict[MetricName, int] = {"AccountsReassigned": 3}
# The reconciler emits these gauges periodically. Each period spans two data points, so that the alarm does not flap.
_GAUGE_PERIOD_MINUTES: dict[MetricName, int] = {
    "RunsLate": 15,
    "RechecksOverdue": 15,
    "ErasuresUndelivered": 15,
    "CatalogDrift": 150,
}


class Monitoring(Construct):
    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        service_name: str,
        api: apigw.HttpApi,
        functions: Functions,
        workflows: Workflows,
        alarm_topic: sns.ITopic,
    ) -> None:
        super().__init__(scope, id)
        self._alarm_action = SnsAction(alarm_topic)
        self._alarms: list[cloudwatch.Alarm] = []
        service_metrics = {name: _build_service_metric(name, service_name) for name in get_args(MetricName)}
        for name, metric in service_metrics.items():
            self._add_alarm(name, metric, _ALARM_DESCRIPTIONS[name], threshold=_ALARM_THRESHOLDS.get(name, 1))

        reconciler = functions["reconciler"]
        self._add_alarm(
            "ApiErrors",
            api.metric_server_error(statistic="Sum"),
            "The API returns 5xx. See its access log.",
            threshold=3,
        )
        self._add_alarm(
            "DailyFailed",
            workflows.daily.metric_failed(),
            "The day's runs did not all start. Start the daily workflow again.",
        )
        self._add_alarm(
            "DailyTimedOut", workflows.daily.metric_timed_out(), "The day's runs did not end within the day."
        )
        self._add_alarm(
            "DailyBeginErrors",
            functions["daily_begin"].metric_errors(),
            "Daily runs cannot be created. See the log of daily_begin.",
            threshold=5,
        )
        self._add_alarm(
            "ReconcilerErrors",
            reconciler.metric_errors(period=Duration.minutes(15)),
            "The reconciler fails, so locks stay held and the other alarms may be silent. See its log.",
            threshold=3,
        )
        self._add_alarm(
            "ReconcilerSilent",
            reconciler.metric_invocations(period=Duration.minutes(30)),
            "The reconciler is not running, so locks stay held and the other alarms may be silent.",
            below_threshold=True,
        )

        state_machines = {"full": workflows.full, "warehouse": workflows.warehouse}
        metrics_by_title = {
            "Service errors": list(service_metrics.values()),
            "API requests": [
                api.metric_count(label="all"),
                api.metric_client_error(label="4xx"),
                api.metric_server_error(label="5xx"),
            ],
            "API latency": [api.metric_latency(statistic=statistic, label=statistic) for statistic in ("p50", "p99")],
            "Exports succeeded": [machine.metric_succeeded(label=name) for name, machine in state_machines.items()],
            "Exports failed": [machine.metric_failed(label=name) for name, machine in state_machines.items()],
            "Longest export": [
                machine.metric_time(statistic="Maximum", label=name) for name, machine in state_machines.items()
            ],
            "Function errors": [functions[spec.name].metric_errors(label=spec.name) for spec in FUNCTION_SPECS],
            "Function throttles": [functions[spec.name].metric_throttles(label=spec.name) for spec in FUNCTION_SPECS],
            "Longest file-building invocation": [
                functions[spec.name].metric_duration(statistic="Maximum", label=spec.name)
                for spec in FUNCTION_SPECS
                if spec.builds_files
            ],
        }
        self.dashboard = cloudwatch.Dashboard(self, "Dashboard", default_interval=Duration.days(3))
        self.dashboard.add_widgets(cloudwatch.AlarmStatusWidget(alarms=self._alarms, title="Alarms", width=24))
        self.dashboard.add_widgets(
            *(cloudwatch.GraphWidget(title=title, left=metrics, width=8) for title, metrics in metrics_by_title.items())
        )

    def _add_alarm(
        self, id: str, metric: cloudwatch.Metric, description: str, *, threshold: int = 1, below_threshold: bool = False
    ) -> None:
        comparison, missing_data = cloudwatch.ComparisonOperator, cloudwatch.TreatMissingData
        alarm = metric.create_alarm(
            self,
            id,
            alarm_description=description,
            threshold=threshold,
            evaluation_periods=1,
            comparison_operator=comparison.LESS_THAN_THRESHOLD
            if below_threshold
            else comparison.GREATER_THAN_OR_EQUAL_TO_THRESHOLD,
            treat_missing_data=missing_data.BREACHING if below_threshold else missing_data.NOT_BREACHING,
        )
        alarm.add_alarm_action(self._alarm_action)
        self._alarms.append(alarm)


def _build_service_metric(name: MetricName, service_name: str) -> cloudwatch.Metric:
    return cloudwatch.Metric(
        namespace=METRICS_NAMESPACE,
        metric_name=name,
        dimensions_map={"service": service_name},
        statistic="Maximum" if name in _GAUGE_PERIOD_MINUTES else "Sum",
        period=Duration.minutes(_GAUGE_PERIOD_MINUTES.get(name, 5)),
    )
