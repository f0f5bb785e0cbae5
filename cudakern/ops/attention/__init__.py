"""Triangle attention: its core, the whole layer, and the bias that a pair tensor gives."""
