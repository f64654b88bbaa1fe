"""Small programs that a fusing compiler tends to get wrong, each held to eager's answer."""
