"""The bucket, the two tables and the KMS key. All are retained when the stack is deleted."""

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from constructs import Construct

from offramp.common import deployment
from offramp_infra.suppressions import suppress_rule

RETENTION_DAYS_BY_PREFIX = {
    deployment.FULL_PREFIX: deployment.FULL_RETENTION_DAYS,
    deployment.WAREHOUSE_PREFIX: deployment.WAREHOUSE_RETENTION_DAYS,
    deployment.TEMPORARY_PREFIX: deployment.TEMPORARY_RETENTION_DAYS,
}
# Deletes a resource only if the deployment that creates it rolls back.
_REMOVAL_POLICY = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE


class Storage(Construct):
    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        self.bucket = self._create_bucket()

        self.records = self._create_table("Records", point_in_time_recovery=True)
        self.records.add_global_secondary_index(
            index_name=deployment.QUEUE_INDEX_NAME,
            partition_key=_define_string_attribute("queue"),
            sort_key=_define_string_attribute("due"),
        )

        self.transient = self._create_table("Transient", point_in_time_recovery=False)
        suppress_rule(self.transient, "DDB3", "It stores the ids of erased people, which must not be in backups.")

        self.secrets_key = kms.Key(
            self,
            "SecretsKey",
            description="Encrypts the secrets of customers' buckets for Offramp.",
            enable_key_rotation=True,
            removal_policy=_REMOVAL_POLICY,
        )

    def _create_bucket(self) -> s3.Bucket:
        # No versioning: an old version would outlive its retention and the account's deletion.
        bucket = s3.Bucket(
            self,
            "Files",
            encryption=s3.BucketEncryption.S3_MANAGED,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            enforce_ssl=True,
            minimum_tls_version=1.2,
            removal_policy=_REMOVAL_POLICY,
            lifecycle_rules=[
                s3.LifecycleRule(id="unfinished-uploads", abort_incomplete_multipart_upload_after=Duration.days(1)),
                *(
                    s3.LifecycleRule(id=prefix.rstrip("/"), prefix=prefix, expiration=Duration.days(day_count))
                    for prefix, day_count in RETENTION_DAYS_BY_PREFIX.items()
                ),
            ],
        )
        suppress_rule(
            bucket,
            "S1",
            "The account's audit log records every signed URL; server access logs would outlive a deleted account.",
        )
        return bucket

    def _create_table(self, id: str, *, point_in_time_recovery: bool) -> dynamodb.Table:
        return dynamodb.Table(
            self,
            id,
            partition_key=_define_string_attribute("pk"),
            sort_key=_define_string_attribute("sk"),
            time_to_live_attribute="ttl",
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            encryption=dynamodb.TableEncryption.AWS_MANAGED,
            point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
                point_in_time_recovery_enabled=point_in_time_recovery
            ),
            removal_policy=_REMOVAL_POLICY,
        )


def _define_string_attribute(name: str) -> dynamodb.Attribute:
    return dynamodb.Attribute(name=name, type=dynamodb.AttributeType.STRING)
