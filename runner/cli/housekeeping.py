def tag() -> None:
    raise NotImplementedError


def note() -> None:
    raise NotImplementedError


def rm() -> None:
    raise NotImplementedError


def cache() -> None:
    raise NotImplementedError
