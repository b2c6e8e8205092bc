"""The commands other than `mfi run` and `mfi serve`, apart from their flags and their output."""
