"""The errors a user can see. Each carries the exit code that the command line gives it."""


class AutotuneError(Exception):
    """A fault of our own, and the base of the others."""

    exit_code = 1


class BadInput(AutotuneError):
    """A job file, space, trace or configuration is wrong. Names the file, place and cause."""

    exit_code = 2


class NothingFits(AutotuneError):
    """No configuration runs the job within the memory it has."""

    exit_code = 3


class JobBroken(AutotuneError):
    """The user's command, or the environment it runs in, does not work."""

    exit_code = 4


def check_format(found: object, known: int, what: str) -> None:
    """Refuses a stored file whose format version this release does not know."""
    version = str(found).strip()
    if not (version.isascii() and version.isdigit() and len(version) < 10 and int(version) >= 1):
        raise BadInput(f"{what} has `{version[:40]}` as its format, which is no version number.")
    if int(version) > known:
        raise BadInput(
            f"{what} has format {version}, and this release reads up to format {known}. "
            "Upgrade alloc-autotune to open it."
        )
