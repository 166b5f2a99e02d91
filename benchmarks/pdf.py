"""The time that a PDF's page takes, and OCR's time, memory and share of words found.

python -m benchmarks.pdf FOLDER [--scans 20]

For OCR, pages with known text are printed to grey JPEG pictures, each a little skewed.
"""

import argparse
import io
import random
import re
import resource
import time
import unicodedata
from collections import Counter
from pathlib import Path
from statistics import mean, median

import pypdfium2

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters.pdf import from_pdf, from_picture

DPI, MOST_SKEW, JPEG_QUALITY = 200, 1, 60
FEWEST_WORDS = 50


def words(text):
    return Counter(re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower()))


def printed(file, number, skew):
    page = pypdfium2.PdfDocument(file)[number].render(DPI / 72).to_pil().convert("L")
    stream = io.BytesIO()
    skewed = page.rotate(skew, resample=3, expand=True, fillcolor=255)
    skewed.save(stream, "JPEG", quality=JPEG_QUALITY)
    return stream.getvalue()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pdf", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scans", type=int, default=20, help="pages to read by OCR")
    given = parser.parse_args(arguments)

    pages, seconds = [], {}
    for file in sorted(given.folder.glob("*.pdf")):
        data, start = file.read_bytes(), time.process_time()
        texts = from_pdf(data, lambda draw: None).text.split("\f")[:-1]
        seconds[file] = time.process_time() - start, len(texts)
        pages += [(file, number, text) for number, text in enumerate(texts)]
    total = sum(spent for spent, _ in seconds.values())
    slowest = max(spent / count for spent, count in seconds.values())
    print(f"{len(pages):,} pages: {1000 * total / len(pages):.1f} ms of CPU each", end="; ")
    print(f"{1000 * slowest:.1f} in the slowest file")

    chance, shares, times = random.Random(0), [], []
    full = [page for page in pages if page[2].count(" ") >= FEWEST_WORDS]
    for file, number, text in chance.sample(full, min(given.scans, len(full))):
        picture = printed(file, number, chance.uniform(-MOST_SKEW, MOST_SKEW))
        start = time.process_time()
        try:
            found = words(from_picture(picture).text)
        except InputError:
            found = Counter()
        times.append(time.process_time() - start)
        shares.append((words(text) & found).total() / words(text).total())
    if shares:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"OCR of {len(shares)} pages: {median(times):.1f} s of CPU (median)", end="; ")
        print(f"{mean(shares):.1%} of words, {min(shares):.1%} at least; {peak:,.0f} MiB at most")


if __name__ == "__main__":
    main()
