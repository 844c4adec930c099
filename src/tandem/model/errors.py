class Unsupported(Exception):
    """The model cannot run in the way that was tried. The message is a clause: "it has recurrent layers"."""
