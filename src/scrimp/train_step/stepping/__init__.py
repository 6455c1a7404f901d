"""What happens around the step of the user's optimizer."""
