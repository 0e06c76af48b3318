"""The API models of a recipe."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Purpose = Literal[
    "connect",
    "sync",
    "tables",
    "load",
    "erase",
    "view",
    "schedule",
    "external",
    "delta_connect",
    "delta_tables",
    "cleanup",
]


class Step(BaseModel):
    model_config = ConfigDict(frozen=True)

    purpose: Purpose
    title: str
    description: str
    language: Literal["sql", "shell"]
    code: str = Field(description="Ready to run, except for placeholders in <angle brackets>.")


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    warehouse: Literal["BigQuery", "Snowflake", "DuckDB"]
    steps: list[Step] = Field(description="Empty if there is nothing to load; the notes then give the reason.")
    notes: list[str]
