"""The other toolkits, each run in an environment of its own."""
