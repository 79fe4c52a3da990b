"""HTML reports and the workbench. They only display numbers that lower layers compute."""
