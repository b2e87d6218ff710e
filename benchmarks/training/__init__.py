"""Training speed beside other libraries, and how it holds up as logs and tables grow."""
