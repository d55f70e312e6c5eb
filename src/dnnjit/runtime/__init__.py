"""The native code that every call passes through: entry point, program loop and thread pool."""
