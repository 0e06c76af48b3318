"""Uploads files to a customer's bucket."""
