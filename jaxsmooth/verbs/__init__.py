"""What users call. Each turns its input into batches for the one pipeline."""
