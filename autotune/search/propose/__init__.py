"""What to replay and to run next."""
