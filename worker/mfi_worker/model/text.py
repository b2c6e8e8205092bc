"""Formats user-supplied text and counts for messages and tables."""


def escape_control_characters(text: str) -> str:
    """Returns `text` with non-printable characters escaped, to prevent terminal injection."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def pluralize(number: int, noun: str) -> str:
    """Returns `number` followed by the singular or plural of `noun`, such as "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
