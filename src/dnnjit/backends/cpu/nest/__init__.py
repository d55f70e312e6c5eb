"""Maps and reductions over any strides."""
