"""benchdnn's input language: batch files, flags, attributes, tags and problem descriptors."""
