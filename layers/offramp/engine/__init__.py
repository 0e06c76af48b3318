"""Plans, builds and finalizes exports, without AWS."""
