from pathlib import Path


def contents(folder="."):
    """Every path in the folder, with a file's bytes and time."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(path): path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
