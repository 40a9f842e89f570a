from pathlib import Path

#: An ordinary user, and a further group of theirs.
USER, OTHER_GROUP = 4321, 4322


def contents(folder="."):
    """Every path in the folder, with a file's bytes and time."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(path): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
