"""The fast algebra behind the smoothers."""
