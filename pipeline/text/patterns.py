"""Restates a tiktoken pattern, which is in Rust's syntax, for Oniguruma, which reads some signs otherwise."""

import re

import tokenizers
from tokenizers import pre_tokenizers

_ESCAPE = r"\\[pPxuU]\{[^}]*\}|\\[pP]\w|\\x\w\w|\\u\w{4}|\\U\w{8}|\\."
_SIGN = re.compile(
    rf"(?P<escape>{_ESCAPE})|(?P<flags>\(\?[a-zA-Z]*(?:-[a-zA-Z]+)?[:)])|(?P<group>\((?:\?(?:<?[=!]|>|P?<\w+>))?)"
    r"|(?P<repeat>(?:[*+?]|\{\d*,?\d*\})[?+]?)|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(rf"{_ESCAPE}|\[:\^?\w+:\]|\[\^?\]?|--|~~|.", re.DOTALL)
_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d}"
_CLASSES = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}
_ALIKE = "sSdDrntfvAz"


def splitter(pattern: str) -> pre_tokenizers.Split:
    """What splits a text as tiktoken does with this pattern. Raises ValueError for syntax that has no counterpart."""
    restated = tokenizers.Regex(_restated(pattern))
    # tiktoken drops what its pattern does not match. The usual ones match everything, for which the engine is faster.
    matches = pre_tokenizers.Split(restated, "removed", invert=True)
    sample = [*map(chr, range(0x250)), *map(chr, range(0x250, 0xD800, 61)), "\U0001f600", "\U000e0001"]
    return pre_tokenizers.Split(restated, "isolated") if all(map(matches.pre_tokenize_str, sample)) else matches


def _restated(pattern: str) -> str:
    signs: list[str] = []
    # Where each open group begins among the signs, with the flags outside it; and where the last item begins.
    groups: list[tuple[int, str]] = []
    at, item, flags = 0, 0, ""
    while found := _SIGN.match(pattern, at):
        sign, at, start = found[0], found.end(), len(signs)
        if found["repeat"]:
            if sign.endswith("}+"):
                # For Oniguruma this would repeat the repeat, and `{2}?` would make it optional.
                signs[item:], sign = ["(?>", *signs[item:]], sign[:-1] + ")"
            signs.append(sign[:-1] if re.fullmatch(r"\{\d+\}\?", sign) else sign)
            continue
        if found["flags"]:
            on, _, off = sign[2:-1].partition("-")
            # Oniguruma would draw the later alternatives into a group with flags that are set midway.
            if (
                set(on + off) - set("imsu")
                or "u" in off
                or (sign[-1] == ")" and signs and not signs[-1].startswith("("))
            ):
                raise _unknown(sign)
            groups += [(start, flags)] if sign[-1] == ":" else []
            flags = "".join(set(flags + on) - set(off))
            case = "i" if "i" in on else "-i" if "i" in off else ""
            sign = f"(?{case}{sign[-1]}" if case or sign[-1] == ":" else ""
        elif found["group"]:
            groups.append((start, flags))
            sign = "(?:" if re.search(r"<\w", sign) else sign
        elif sign == ")" and groups:
            start, flags = groups.pop()
        elif sign == "[":
            sign, at = _class(pattern, at - 1)
        elif found["escape"]:
            sign = _escape(sign)
        elif sign in "^$" and "m" not in flags:
            sign = r"\A" if sign == "^" else r"\z"
        elif sign == "." and "s" in flags:
            sign = r"[\s\S]"
        item = start
        signs += [sign] if sign else []
    return "".join(signs)


def _class(pattern: str, at: int) -> tuple[str, int]:
    """The class of characters that begins here, and where it ends."""
    signs: list[str] = []
    depth = 0
    while (depth or not signs) and (found := _IN_CLASS.match(pattern, at)):
        sign, at = found[0], found.end()
        if sign in ("--", "~~") or sign.startswith("[:"):
            raise _unknown(sign)
        depth += sign.startswith("[") - (sign == "]")
        signs.append(_escape(sign) if sign.startswith("\\") else sign)
    return "".join(signs), at


def _escape(sign: str) -> str:
    kind, rest = sign[1], sign[2:].strip("{}")
    if kind in "pP":
        return rf"\{kind}{{{rest}}}"
    if kind in "xuU":
        return rf"\x{{{rest}}}"
    if sign in _CLASSES:
        return _CLASSES[sign]
    if (kind.isalnum() and kind not in _ALIKE) or kind in "<>":
        raise _unknown(sign)
    return sign


def _unknown(sign: str) -> ValueError:
    return ValueError(f"tokenizer.pattern has {sign!r}, which tokenizers would read otherwise. Write it without that")
