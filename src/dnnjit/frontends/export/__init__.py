"""Programs as object files with C headers."""
