"""Figures as people read them. What was not measured is a dash."""

UNMEASURED = "-"


def number(value: float | None) -> str:
    if value is None:
        return UNMEASURED
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def counted(count: float, noun: str) -> str:
    return f"{number(count)} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Only none and all are 0% and 100%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNMEASURED
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 100:
        return f"{seconds:.3g} s"
    if seconds < 3570:
        minutes, rest = divmod(round(seconds), 60)
        return f"{minutes} min {rest} s".removesuffix(" 0 s")
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min".removesuffix(" 0 min")


def size(num_bytes: float | None) -> str:
    if num_bytes is None:
        return UNMEASURED
    if num_bytes < 1000:
        return f"{num_bytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        num_bytes /= 1024
        if num_bytes < 999.5:
            return f"{num_bytes:.1f} {unit}"
    return f"{num_bytes / 1024:,.1f} TiB"


def printable(text: str, width: int) -> str:
    """One line that cannot steer a terminal."""
    line = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text[: width + 1])
    return line if len(line) <= width else line[: width - 3] + "..."
