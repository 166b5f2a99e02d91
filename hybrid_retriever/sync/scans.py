"""OCR during a sync. It is slow, so it can wait for all other text, and reads no page twice."""

from collections.abc import Callable
from dataclasses import dataclass, field

from xxhash import xxh3_128_hexdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.readers.files import Scan
from hybrid_retriever.store.sync_state import SyncState


@dataclass
class ScanReader:
    """The `Recogniser` of one file. While it `waits`, it only counts the pages."""

    state: SyncState
    file: str
    waits: bool = True
    waiting: int = 0
    digests: set[str] = field(default_factory=set)  # of the pages that it read
    on_page: Callable[[], object] = lambda: None

    def __call__(self, draw: Callable[[], Array]) -> Scan | None:
        from hybrid_retriever.readers.converters.ocr import recognise

        if self.waits:
            self.waiting += 1
            return None
        image = draw()
        digest = xxh3_128_hexdigest(image.tobytes())
        scan = self.state.scan(digest) or recognise(image)
        self.state.save_scan(digest, self.file, scan)
        self.digests.add(digest)
        self.on_page()
        return scan
