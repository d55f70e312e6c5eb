"""oneDNN's Graph API: its operations as a table of dnnjit's own, partitions of them, and their JSON form."""

from dnnjit.frontends.graph_api import constants, functions, network, partitions, serial  # noqa: F401
