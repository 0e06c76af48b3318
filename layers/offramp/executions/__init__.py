"""What jobs and runs share: their records, locks and output files, and the step runner."""
