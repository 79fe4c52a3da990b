"""The calibration engine. Start at `engine.py`."""
