"""`dnnjit bench`: checks and times the library on problems written in the language of oneDNN's benchdnn.

`syntax` turns words into cases, and `drivers` turn a case into a `Call` of the public interface. The library,
the float64 `oracles` and the `peers` then each carry out that same call.
"""
