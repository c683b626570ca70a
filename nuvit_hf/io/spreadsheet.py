"""Users' text in files that a spreadsheet may open."""


def as_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_number = cell[1:].replace(".", "", 1).isdecimal() and cell[0] in "+-"
    return "'" + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else cell
