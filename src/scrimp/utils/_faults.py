"""Telling a failure of the machine from bad input, behind another library's error."""

import errno

# No file's contents cause these.
_OF_THE_MACHINE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EMFILE}


def system_fault(error: BaseException, *more_numbers: int) -> OSError | None:
    """Return the full disk or the like that is `error`, or that led to it."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, OSError) and cause.errno in (*_OF_THE_MACHINE, *more_numbers):
            return cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None
