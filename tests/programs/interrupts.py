"""Lets Ctrl-C raise only within a call that expects it.

Elsewhere it could fall between a call and the assignment of its request, as in any Python program.
"""

import signal

_waiting = []


def _interrupt(*_):
    if _waiting:
        _waiting.clear()
        raise KeyboardInterrupt


signal.signal(signal.SIGINT, _interrupt)


def interruptibly(call, *arguments):
    """Returns whether Ctrl-C has ended the call, and otherwise its result too."""
    try:
        _waiting.append(True)
        result = call(*arguments)
        _waiting.clear()
        return False, result
    except KeyboardInterrupt:
        return True, None
