"""The load generator behind bench/serve.py."""
