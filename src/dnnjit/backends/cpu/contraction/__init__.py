"""Matrix products, and what is built from their tiles."""
