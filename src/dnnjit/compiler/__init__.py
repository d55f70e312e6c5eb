"""From a traced call to a native program, and the native code that runs it."""
