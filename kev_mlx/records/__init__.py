"""Rows of requests, labelled or not, in and out of files."""
