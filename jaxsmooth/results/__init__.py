"""Fits, and their text, tables and figures."""
