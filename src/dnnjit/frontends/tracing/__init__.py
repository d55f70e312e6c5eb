"""From a Python function of operations to one program: what `compile` is made of."""
