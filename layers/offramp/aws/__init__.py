"""The service's own AWS resources, one class for each, with its settings, logs and metrics."""
