"""Recipes that load the warehouse export into BigQuery, Snowflake and DuckDB."""

from offramp.warehouse_export.recipes.model import Recipe, Step
from offramp.warehouse_export.recipes.rendering import RecipeOptions, render_recipes

__all__ = ["Recipe", "RecipeOptions", "Step", "render_recipes"]
