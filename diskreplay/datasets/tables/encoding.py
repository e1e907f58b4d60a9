"""A text's encoding: Unicode, or the Windows-1252 that Western spreadsheets save.

Almost any bytes decode as Windows-1252, so chardet is asked whether they are more likely something
else. It cannot tell which from a few words, so such a text is refused and not decoded by its guess.
"""

import codecs
import json
import re
from contextlib import suppress

from diskreplay.common.advice import option
from diskreplay.datasets.checks import needing
from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError

_SAVED = ["gb18030", "big5", "cp932", "cp949", "mac-roman", "cp850"]
_SAVED += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1257"]
"""What else spreadsheets save. Text in any other script is also more like one of these."""
_UNTELLING = re.compile(
    r"""(?<![^\0-\x7f]) (
        [äöüßéáíóúç]{1,2} | ç?(ã(?=o)|õ(?=e)) | ñ(?=[aeio]) | [êî](?=t) | (?<=[aeiou])[ïë]
        | (?<![aeiouy]) ([òå] | è(?=s?\b|[^aeiouy\s]{1,3}e) | (?<=[dls])ì\b | [æø](?![aeiou]))
        | (?<![a-z])[€£§°±Ø„“”«»\u2013] | [€°²“”»](?![a-z]) | (?<=m)³
        | \bµ | [àù·] | \xa0 | (?<=[a-z])\u2019
    ) (?![^\0-\x7f])""",
    re.VERBOSE,
)
"""Western accents and signs in their usual places. Of these alone, chardet can make nothing."""


def encoding_of(head: bytes, job: Job) -> str:
    """The encoding of the text that starts with `head`."""
    encoding: str = json.detect_encoding(head)
    with suppress(UnicodeError):
        codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < SLAB_BYTES)
        # A start in ASCII does not show what the rest is in.
        return job.encoding if job.encoding and head.isascii() else encoding
    if job.encoding:
        return job.encoding
    cells = [cell for cell in dict.fromkeys(re.split(b"[\r\n\t;,]", head)) if not cell.isascii()]
    western = (sample := b" ".join(cells)).decode("cp1252", "replace")
    if not _UNTELLING.sub("", western).isascii():
        with needing("tables"):
            import chardet
        guess = chardet.detect(sample, include_encodings=_SAVED)["encoding"] or "ascii"
        if sample.decode(guess, "ignore") != western:
            raise DatasetError(
                f"the text is not UTF-8, and looks more like {guess} than Windows-1252; pass its "
                f"{option('encoding')}, or save it as UTF-8"
            )
    job.note(f"the text is not UTF-8, and was read as Windows-1252, as in {western[:60]!r}")
    return "cp1252"
