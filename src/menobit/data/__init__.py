"""Reading calibration and evaluation text, and tokenizing it into sequences."""
