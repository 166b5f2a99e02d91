"""What the tests of the readers share."""


def fields(documents):
    return [(each.id, each.title, each.text, own(each.metadata)) for each in documents]


def own(metadata):
    return {
        key: metadata[key] for key in metadata.keys() - {"source", "format", "folder", "modified"}
    }


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
