"""Runs a decoder: the memory plan, prefill, decode steps, speculation, graphs and the warm-up."""
