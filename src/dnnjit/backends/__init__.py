"""The machines that run forms: a planner for each form, and the kernels that it launches."""
