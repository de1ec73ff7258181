"""Tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark. No other encoding is ever guessed."""

import codecs
import re
import unicodedata
from collections import Counter

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SAMPLE = 2**12
# Without the bytes that text in one-byte units does hold: white space, the escape of colours, and DOS's end mark.
_CONTROLS = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_ASCII = re.compile(r"[ -~\t\n\r]")
_SIGNS = re.compile("[\t\n\r -~\xa0-\xff\u200b-\u201f\u2026\u20ac\u3000-\u30ff\uff01-\uff9f\U0001f000-\U0001faff]")
# The characters in everyday use, as each national standard orders them.
_EVERYDAY = (("gb2312", 0xB0, 0xF7), ("big5", 0xA4, 0xC6), ("euc_jp", 0xB0, 0xCF), ("euc_kr", 0xB0, 0xC8))


def encoding_of(head: bytes, named: str | None = None) -> tuple[str, int]:
    """The encoding of text that begins so, and the bytes of its mark. `named` is the source's `encoding`."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    sample = head[:_SAMPLE]
    if named is None:
        return _unmarked(sample), 0
    name = codecs.lookup(named).name
    return _likelier(sample, name)[0] if name in ("utf-16", "utf-32") else name, 0


def control_count(data: bytes) -> int:
    """The bytes that are rare in any text but UTF-16 and UTF-32."""
    return len(data) - len(data.translate(None, _CONTROLS))


def _unmarked(sample: bytes) -> str:
    controls = control_count(sample)
    # In UTF-16, the high byte of Devanagari and Bengali is that of a tab.
    if not controls and _decoded(sample, "utf-8") and not re.fullmatch(rb"(\t[^\t\n]){4,}|([^\t\n]\t){4,}", sample):
        return "utf-8"
    # Hardly any other bytes are valid UTF-32.
    encoding, text = _likelier(sample, "utf-32")
    if text and 2 * text.count("\0") < len(text):
        return encoding
    # UTF-16 shows in the zero byte beside each ASCII character.
    even, odd = sample[0:64:2], sample[1:64:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    if controls == 1 and re.fullmatch(r"[\w ,.]+[\0-\x1f][\w ,.]+\s*", _decoded(sample, "utf-8")):
        return "utf-8"
    # Nearly any bytes are valid UTF-16, and ASCII reads as rare Chinese. So the characters must be likely ones.
    encoding, text = _likelier(sample, "utf-16")
    plain = len(_ASCII.findall(text))
    if 8 * plain > len(text) and plain >= 4 and 10 * plain >= 9 * sample.count(0):
        needed = 0.5
    elif controls or b"\t" in sample[:2]:
        needed = 0.85
    elif len(set(text)) >= 10:
        needed = 0.95
    else:
        return "utf-8"
    return encoding if _likelihood(text) >= needed else "utf-8"


def _likelier(sample: bytes, family: str) -> tuple[str, str]:
    """The byte order that gives the likelier text, and that text."""
    readings = [(encoding, _decoded(sample, encoding)) for encoding in (f"{family}-le", f"{family}-be")]
    return max(readings, key=lambda one: _likelihood(one[1]) + len(_ASCII.findall(one[1])) / max(1, len(one[1])))


def _decoded(sample: bytes, encoding: str) -> str:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeError:
        return ""


def _likelihood(text: str) -> float:
    """The share of the distinct characters that are common signs, everyday CJK, or of the two main alphabets."""
    distinct = set(text)
    letters = [c for c in distinct if "\u0100" <= c < "\u2000" and unicodedata.category(c)[0] in "LMNP"]
    alphabets = Counter(ord(letter) >> 8 for letter in letters).most_common(2)
    others = sum(bool(_SIGNS.match(c)) or (c >= "\u4e00" and _is_everyday(c)) for c in distinct)
    return (others + sum(count for _, count in alphabets if count > 1)) / max(1, len(distinct))


def _is_everyday(character: str) -> bool:
    return any(first <= character.encode(standard, "replace")[0] <= last for standard, first, last in _EVERYDAY)
