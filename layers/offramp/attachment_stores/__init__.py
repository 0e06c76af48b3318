"""Reading attachments from the vendor's S3-compatible stores."""
