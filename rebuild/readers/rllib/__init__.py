def read(source: object, options: object) -> None:
    return None
