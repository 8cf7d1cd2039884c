"""The signs with which spreadsheets and word processors write numbers."""

import re

_MINUS_SIGNS = dict.fromkeys(map(ord, "\u2212\u2010\u2011\u2012\u2013\ufe63\uff0d"), "-")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u202f\u2009\u2007](?=\d{3}(?!\d))")


def plain_signs(text: str) -> str:
    """With ASCII's minus for a spreadsheet's, and no unbreakable spaces between thousands."""
    if text.isascii():
        return text
    return _THOUSANDS_SPACE.sub("", text.translate(_MINUS_SIGNS))
