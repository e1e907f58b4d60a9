"""A text's encoding: Unicode, or the Windows-1252 that Western spreadsheets save.

Almost any bytes decode as Windows-1252, and a detector cannot tell from a few words. So a text is
taken for it only if it is then spelled as Western languages are.
"""

import codecs
import json
import re
from contextlib import suppress

from diskreplay.common.advice import option
from diskreplay.datasets.checks import needing
from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.segments import Job
from diskreplay.errors import DatasetError

_WESTERN = "windows-1252"
_ENOUGH_WORDS = 10
_WESTERN_SPELLING = re.compile(
    r"""
    [äöüáéíóúâîôçß] | š(?=[aeiouk]) | ž(?=[aeiou])  # The same bytes in Windows-1250.
    # Other letters, in their Western places. Czech "kočka" reads "koèka", which fits none.
    | ((?<=[^aeiouyáíú])|(?<=io|[gq]u|po))è(?=s?$|[^aeiouy]{1,3}[eè]|[gq]u|nci|ri|t[io]|n$)
    | ^è(?=$|re$) | (?<=i)è(?=[cgmrvt]r?e) | à | (?<=[aeiou])ë | (?<=[aeou])ï(?=[a-z])
    | (?<![iz])ê(?=[lmnqsv]|t(e|é|re|s?$)|ch) | (?<=[cuv])ê$ | ê(?=nci) | û(?=[rt]$|[lrt][eé])
    | (?<![aeiouyáéíóú])([æå]|ø(?!$))(?![aeiouáéíú]) | (?<=[jkrs])ø(?=$|e[nrt]) | å(?=e) | æ(?=r)
    | (?<=[ls])ì$ | (?<=[eor]d)ì$ | (?<=[inos])ù$ | (?<![aeoáéíú])ò(?![aeiou]) | œ(?=[iu])
    | ñ(?=[aeiouáéíóú]) | õ(?=e) | ã(?=[eo]) | (?<=[çh])ã
    # Signs and units, beside words.
    | (?<![a-z])[€£¥¢§©®±²³¼½¾\xd7÷‰•ø«»](?![a-zß-ÿ]) | ^[µ°\xa0] | [€®™°²ºª«»“”\u2018\xa0]+$
    | (?<=m)³$ | (?<=[a-z])[\u2019\xb4] | \u2019$ | (?<=l)·(?=l) | […\xad] | —(?!n$)
    | (?<![aeiou])\u2013 | \u2013(?![aeiou])
    """,
    re.VERBOSE,
)
_OPENING_MARK = re.compile("[„“”«»\u2018\u201a¿¡](?<![A-Za-z].)(?=.{1,200}[“”«»\u2018\u2019?!])")
_NOT_WESTERN = re.compile("[a-z][À-ÞŠŒŽŸ]|[À-ÿ]{4}|^[À-ÿ]{2,}$")
"""A capital inside a word, or a word of another script."""


def encoding_of(head: bytes, job: Job) -> str:
    """The encoding of the text that starts with `head`."""
    encoding: str = json.detect_encoding(head)
    with suppress(UnicodeError):
        codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < SLAB_BYTES)
        # A start in ASCII does not show what the rest is in.
        return job.encoding if job.encoding and head.isascii() else encoding
    if job.encoding:
        return job.encoding
    with needing("tables"):
        import chardetng_py
    text = _OPENING_MARK.sub(" ", head.decode(_WESTERN, "replace"))
    words = [word for word in set(re.findall("[^\0-@[-`{-\x7f]+", text)) if not word.isascii()]
    odd, guess = [word for word in words if not _is_western(word)], chardetng_py.detect(head)
    if guess == _WESTERN and len(words) >= _ENOUGH_WORDS:
        # With so many, the detector tells Icelandic from Turkish, and a few odd names may pass.
        # It still mistakes Hungarian, whose ő and ű read õ and û.
        odd = [word for word in odd if not re.search("(?i)[ðþý]", word)]
        odd = odd if len(odd) * 5 > len(words) else [w for w in odd if re.search("(?i)[õû]", w)]
    if odd:
        likely = "Windows-1250, GBK, Mac Roman or CP850" if guess == _WESTERN else guess
        raise DatasetError(
            f"the text is not UTF-8, and {min(odd)[:40]!r} does not look like Windows-1252; its "
            f"encoding may be {likely.replace('gb18030', 'GBK')}; pass its {option('encoding')}, "
            "or save it as UTF-8"
        )
    job.note("the text is not UTF-8, and was read as Windows-1252")
    return _WESTERN


def _is_western(word: str) -> bool:
    return _WESTERN_SPELLING.sub("", word.lower()).isascii() and not _NOT_WESTERN.search(word)
