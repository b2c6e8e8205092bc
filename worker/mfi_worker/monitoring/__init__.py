"""Observability: metrics, health probes, logging and memory usage.

This package re-exports nothing, so that a command that only logs does not import the HTTP server.
"""
