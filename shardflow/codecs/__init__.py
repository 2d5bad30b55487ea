"""Bytes to arrays and back. Nothing here reads a file or imports torch."""
