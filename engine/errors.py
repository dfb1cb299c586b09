class StartupError(Exception):
    """The engine cannot start for a reason the user can fix; the message is shown without a traceback."""
