"""Value encoding, row encoding and compression, shared by both exports."""
