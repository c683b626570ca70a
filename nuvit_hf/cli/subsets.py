"""`nuvit backproject` and `select`."""

COMMANDS = ()
