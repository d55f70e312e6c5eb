"""Types, views, errors and settings."""
