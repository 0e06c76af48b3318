"""Scores the draft on the schemas in `schemas/`."""

import pytest

from tests.postgres.catalog_tools.labelled_schema import LabelledSchema
from tests.support.catalog_project import CatalogProject
from tests.support.service import get_noon_days_ago


@pytest.mark.long
@pytest.mark.parametrize("schema_name", ["rails", "prisma"])
def test_draft_matches_the_labels_and_passes_the_check(database, tmp_path, schema_name):
    schema, project = LabelledSchema(database, schema_name), CatalogProject(database, tmp_path / "catalog.toml")
    schema.insert_rows(get_noon_days_ago(2))
    project.draft_catalog(account_table=schema.account_table)

    score = schema.compute_score(project.path.read_text())
    assert len(score.correct) >= 0.9 * len(schema.schema.relations)
    assert (score.wrong_without_review, score.wrong_proposals, score.missed_secrets) == ([], [], [])
    assert len(score.false_positives) < len(score.questions) / 4

    assert schema.labels["events_table"] in project.accept_proposals()["events"]["query"]
    assert project.check_catalog().errors == []


@pytest.mark.long
@pytest.mark.parametrize("schema_name", ["rails", "prisma"])
def test_draft_of_an_empty_database_has_no_wrong_scope(database, tmp_path, schema_name):
    schema, project = LabelledSchema(database, schema_name), CatalogProject(database, tmp_path / "catalog.toml")
    project.draft_catalog(account_table=schema.account_table)
    schema.insert_rows(get_noon_days_ago(2))
    score = schema.compute_score(project.path.read_text())
    assert (score.wrong_without_review, score.wrong_proposals) == ([], [])
