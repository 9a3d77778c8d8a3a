"""Terminal output: escaping of user-supplied text, and progress bars."""

from collections.abc import Collection, Iterable

lazy from rich.console import Console
lazy from rich.progress import track


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character replaced by its Python escape sequence.

    This covers C0 and C1 controls (newlines included), bidirectional overrides and lone surrogates.
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def track_progress[Item](items: Collection[Item], description: str) -> Iterable[Item]:
    """Show a progress bar if standard error is a terminal. It has no refresh thread, which would disturb timings."""
    stderr = Console(stderr=True)
    return track(items, description, console=stderr, auto_refresh=False, transient=True, disable=not stderr.is_terminal)
