"""Time, ids, base models and deployment constants. No I/O."""
