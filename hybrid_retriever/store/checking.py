"""Holds the segments against the stored documents, and those against their checksums."""

from hybrid_retriever.errors import StorageError
from hybrid_retriever.store.records import batches
from hybrid_retriever.store.store import Store


def faults_of(store: Store) -> list[str]:
    """What a re-index would mend. Damage to the documents themselves is an error."""
    with store.still() as snapshot:
        if broken := store.catalogue.faults():
            raise StorageError(f"{store.catalogue.path} is damaged ({broken[0]}); restore a backup")
        stored = indexed = 0
        for records in batches(store.catalogue.records()):
            ids = [record.id for record in records]
            stored += len(ids)
            indexed += sum(len(part.find(ids)) for part in snapshot.parts)
        if store.snapshot() is not snapshot:  # a reader without write access cannot take the lock
            raise StorageError(f"{store.path} changed while it was being checked; check again")
    if store.faults or stored == indexed == snapshot.documents:
        return list(dict.fromkeys(store.faults or ()))
    return [f"the segments of {store.path} do not hold the same documents as its catalogue"]
