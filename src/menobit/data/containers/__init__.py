"""Opening files, directories, hub data sets and Python objects as tables of raw rows."""
