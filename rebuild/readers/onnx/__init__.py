from rebuild.containers.source import Source


def recognise(source: Source) -> None:
    return None
