def rerun() -> None:
    raise NotImplementedError
