"""The back end of `torch.compile`: ATen graphs cut into regions, each of which is one native call."""
