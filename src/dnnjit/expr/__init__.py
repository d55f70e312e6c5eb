"""One expression language for activations, post-ops, scales and masks."""
