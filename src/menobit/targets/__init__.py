"""One subpackage for each runtime: the formats it accepts, and how its output is written."""
