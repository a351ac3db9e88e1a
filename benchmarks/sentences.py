"""Sentence embeddings of public English text: real data whose clusters are weak.

The text is Debian's `dict-gcide` (GPL), `dict-wn` (WordNet licence), `dict-foldoc` (GFDL),
`linux-doc` (GPL) and `python3-doc` (PSF licence). The model is all-MiniLM-L6-v2 (Apache 2.0).
"""

import gzip
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 2048
SHARE = Path("/usr/share")
SOURCES = {
    "dict-gcide": "dictd/gcide.dict.dz",
    "dict-wn": "dictd/wn.dict.dz",
    "dict-foldoc": "dictd/foldoc.dict.dz",
    "linux-doc": "doc/linux-doc/html/_sources/**/*.txt",
    "python3-doc": "doc/python3/html/_sources/**/*.txt",
}

# Etymologies, pronunciations, and the marks of links and headings.
MARKUP = re.compile(r"\[[^\]\n]*\]|\\[^\\\n]*\\|[{}`*]|[-=~^]{3,}")
BREAK = re.compile(r'[.;:?!"]\s|\s"|\n\n')
# In a dictionary, a line that is not indented starts the next entry.
ENTRY = re.compile(r"\n(?=\S)")
WORD = re.compile(r"[A-Za-z]{2,}")


def passages() -> Iterator[str]:
    for package, pattern in SOURCES.items():
        paths = sorted(SHARE.glob(pattern))
        if not paths:
            raise SystemExit(f"{SHARE / pattern} is missing. Install the Debian package {package}.")
        for path in paths:
            if path.suffix == ".dz":
                # GCIDE has a few bytes that are not UTF-8.
                yield from ENTRY.split(gzip.decompress(path.read_bytes()).decode(errors="replace"))
            else:
                yield path.read_text(encoding="utf-8")


def sentences() -> list[str]:
    """The distinct sentences and clauses of at least three words."""
    parts = (part for text in passages() for part in BREAK.split(MARKUP.sub("", text)))
    distinct = dict.fromkeys(" ".join(part.split()) for part in parts)
    return [sentence for sentence in distinct if len(WORD.findall(sentence)) >= 3]


@torch.no_grad()
def embed(texts: list[str], device: str) -> Tensor:
    """As `SentenceTransformer.encode`, which spends minutes on the host for a million texts."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device=device).eval()
    model.to(torch.float32 if device == "cpu" else torch.float16)
    tokenizer = model.tokenizer.backend_tokenizer
    tokenizer.enable_truncation(model.max_seq_length)
    tokenizer.enable_padding(pad_to_multiple_of=16)
    parts = []
    for first in range(0, len(texts), BATCH):
        encoded = tokenizer.encode_batch_fast(texts[first : first + BATCH])
        tokens = torch.as_tensor(np.array([each.ids for each in encoded]), device=device)
        features = {"input_ids": tokens, "attention_mask": tokens.ne(0).long()}
        parts.append(model(features)["sentence_embedding"])
    return normalize(torch.cat(parts).float())


@cache
def sentence_embeddings(device: str) -> tuple[Tensor, Tensor]:
    """10,000 queries and the other rows, about a million: unit vectors, 384 wide."""
    # Texts of one length need little padding.
    rows = embed(sorted(sentences(), key=len), device)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).to(device)
    return rows[order[:10_000]], rows[order[10_000:]]
