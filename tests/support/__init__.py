"""What the tests of every operation share."""
