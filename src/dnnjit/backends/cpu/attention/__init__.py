"""Attention: many queries in the lanes, a few queries against a stream of keys, and the gradients."""
