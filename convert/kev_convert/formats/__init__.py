"""The files of a release and of a conversion."""
