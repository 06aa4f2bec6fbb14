"""Kev as MCP tools. They call the HTTP API, in this process or another, and so share its rules and limits."""
