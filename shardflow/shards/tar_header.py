"""A member's header, as `tarfile` writes it. That takes longer than copying a JPEG, so use a template."""

import tarfile

_NAME_BYTES = 100
_MAX_PLAIN_SIZE = 8**11 - 1


def pax_header(name: str, size: int) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = size, 0o444
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


_BLANK = pax_header("", 0)
_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


def tar_header(name: str, size: int) -> bytes:
    if len(name) > _NAME_BYTES or size > _MAX_PLAIN_SIZE or not name.isascii():
        return pax_header(name, size)
    text, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_SUM + sum(text) + sum(digits))
    return b"".join((text.ljust(_NAME_BYTES, b"\0"), _OWNER, digits, _TIME, checksum, _REST))
