"""The uploaded files of a full export: listing, measuring and copying them."""
