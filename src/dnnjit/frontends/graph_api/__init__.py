"""oneDNN's Graph API: its operations as a table of dnnjit's own, partitions of them, and their JSON form."""
