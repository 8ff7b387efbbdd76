"""The workloads' data, from Fashion-MNIST and the GCIDE dictionary. Each gives `(training, held_out)`, shuffled."""

import functools
import gzip
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.common.tasks import GCIDE, Split, fashion_mnist, gcide_text

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
VOCABULARY, WINDOW = 2048, 24
CLICK_FIELDS, CLICK_IDS = 6, 200_000
FIELDS = ("Zo", "Bot", "Chem", "Med", "Anat", "Naut", "Law", "Min")


def _split(x: np.ndarray, y: np.ndarray, held_out: int) -> tuple[Split, Split]:
    order = np.random.default_rng(0).permutation(len(x))
    return (x[order[held_out:]], y[order[held_out:]]), (x[order[:held_out]], y[order[:held_out]])


@functools.cache
def _word_ranks() -> np.ndarray:
    """The dictionary's words, each as its rank by frequency."""
    words = pc.split_pattern(pa.array([gcide_text().replace("\n", " ")]), " ").flatten().dictionary_encode()
    ids = words.indices.to_numpy()
    return np.argsort(np.argsort(-np.bincount(ids), kind="stable"))[ids]


def word_windows() -> tuple[Split, Split]:
    """Runs of common words, each with the next words as its labels."""
    ranks = _word_ranks()[_word_ranks() < VOCABULARY]
    rows = ranks[: len(ranks) // (WINDOW + 1) * (WINDOW + 1)].reshape(-1, WINDOW + 1)
    return _split(rows[:, :-1], rows[:, 1:], 1000)


def clicks() -> tuple[Split, Split]:
    """Shaped like a click log: hashed ids with a long tail, and a binary label.

    The ids are two words, a candidate and their pairs. The label says whether the candidate is the word that follows;
    in three rows of four it was drawn from elsewhere in the text.
    """
    ranks, random = _word_ranks(), np.random.default_rng(0)
    at = 2 + random.permutation(len(ranks) - 2)[:450_000]
    follows = random.random(len(at)) < 0.25
    second, first, candidate = ranks[at - 2], ranks[at - 1], np.where(follows, ranks[at], random.choice(ranks, len(at)))
    pairs = [7919 * a + b for a, b in ((first, candidate), (second, candidate), (second, first))]
    ids = np.stack([first, second, candidate, *pairs], 1) * CLICK_FIELDS + np.arange(CLICK_FIELDS)
    return _split(ids * 2654435761 % 1_000_003 % CLICK_IDS, follows[:, None].astype(np.float32), 50_000)


def block_means() -> tuple[Split, Split]:
    """A table of 49 standardised columns: the mean of each block of 4 by 4 pixels."""
    training, held_out = ((x.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49), y) for x, y in fashion_mnist())
    mean, deviation = training[0].mean(0), training[0].std(0)
    return ((training[0] - mean) / deviation, training[1]), ((held_out[0] - mean) / deviation, held_out[1])


def half_size_images() -> tuple[Split, Split]:
    training, held_out = ((x.reshape(-1, 1, 14, 2, 14, 2).mean((3, 5)), y) for x, y in fashion_mnist())
    return training, held_out


def definitions(tokens: int = 16) -> tuple[Split, Split]:
    """The token ids of the definitions that the dictionary marks with a field, such as (Bot.), and that field."""
    from transformers import BertTokenizerFast

    text = gzip.decompress(GCIDE.read_bytes()).decode("latin-1")
    marked = rf'\(({"|".join(FIELDS)})(?:\["o\]l)?\.\)\s+([A-Z][^\[]{{20,120}})'
    labels, texts = zip(*re.findall(marked, text), strict=True)
    tokenizer = BertTokenizerFast.from_pretrained(ENCODER)
    ids = tokenizer(list(texts), max_length=tokens, padding="max_length", truncation=True)["input_ids"]
    return _split(np.array(ids), np.array(list(map(FIELDS.index, labels))), 3000)
