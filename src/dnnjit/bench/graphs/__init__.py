"""The graph driver: a JSON file, rewritten as the flags ask, run as partitions and checked op by op in float64."""
