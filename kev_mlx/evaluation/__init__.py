"""Answering files of requests, and measuring how far the answers can be trusted."""
