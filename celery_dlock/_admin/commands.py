"""The commands that an operator can paste into a shell to act on one key."""

import os
import shlex

from celery_dlock._admin.facts import Detail, Kind

_PAUSE_SECONDS = 300


def for_key(dlock: str, key: Detail, kind: Kind, *, can_pause: bool) -> dict[str, str]:
    """By what each does. ``dlock`` is the start of the command, with its options."""
    if (word := quoted(key.key)) is None:
        return {}
    word = f"-- {word}" if key.key.startswith("-") else word
    states = {holder.state for holder in key.holders}
    offered = {
        "Show": (True, f"show {word}"),
        "Break": (states - {"pause", "turn"}, f"break {word}"),
        "Forget the success": (key.remembered and not states - {"pause"}, f"break {word}"),
        "End the reservation": (key.reservation, f"break --reservation {word}"),
        "Pause for 5 minutes": (can_pause and kind != "beat", f"pause {word} {_PAUSE_SECONDS}"),
        "Resume": ("pause" in states, f"resume {word}"),
        "Clear the override": (key.override, f"limit --clear {word}"),
    }
    return {title: f"{dlock} {rest}" for title, (fits, rest) in offered.items() if fits}


def quoted(text: str) -> str | None:
    """``None`` for text that no command's argument can hold."""
    if text.isprintable():
        return shlex.quote(text)
    try:
        data = os.fsencode(text)
    except UnicodeEncodeError:
        return None
    # A control character would not survive the page and the clipboard. Bash and zsh read these.
    parts = (chr(x) if 32 <= x < 127 and chr(x) not in "\\'!" else f"\\x{x:02x}" for x in data)
    return None if 0 in data else f"$'{''.join(parts)}'"
