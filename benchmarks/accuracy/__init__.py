"""Accuracy of dcn's defaults beside tuned libraries, on public data and on synthetic logs."""
