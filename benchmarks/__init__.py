"""Benchmarks that set dcn beside other libraries and servers. Run them from the repository's root."""
