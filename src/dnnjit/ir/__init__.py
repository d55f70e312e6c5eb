"""The kernel families, as descriptions that know no machine."""
