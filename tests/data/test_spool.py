import os

import numpy as np
import pytest
import torch

from sharedtraining import DataError, DataSet, MultiDataSet
from sharedtraining.data.partition import distribute
from sharedtraining.data.rows import Form, batches, flatten, from_elements, nest, objects, take
from sharedtraining.data.scratch import Scratch
from sharedtraining.data.spool import Spool

X, Y = ("features", None), ("labels", None)


@pytest.mark.parametrize("is_encrypted", [False, True])
@pytest.mark.parametrize("cached_bytes", [0, 1 << 24])
def test_any_rows_come_back_in_any_order_and_no_file_has_a_name(tmp_path, is_encrypted, cached_bytes, monkeypatch):
    monkeypatch.setattr("sharedtraining.data.spool._CACHED_BYTES", cached_bytes)
    random = np.random.default_rng(0)
    rows = {
        X: random.random((3000, 3, 51), np.float32),
        ("features_mask", None): random.random((3000, 3)) < 0.5,
        Y: random.integers(0, 255, 3000, np.uint8),
        ("labels_mask", None): objects("é" * (i % 7) for i in range(3000)),
    }
    index = random.integers(0, 3000, 500)
    with Spool(Scratch(str(tmp_path), is_encrypted)) as spool:
        for batch in batches(rows, 701):
            spool.append(batch)
        assert not list(tmp_path.iterdir())
        for key, column in spool.read(index).items():
            np.testing.assert_array_equal(column, rows[key][index], strict=True)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({X: np.zeros((1, 4), np.int32)}, r"shape \(3,\) in some examples and \(4,\)"),
        ({X: np.full((1, 3), 0.5, np.float32)}, "int32 in some examples and float32"),
        ({X: np.full((1, 3), 2**40)}, "int32 in some examples and int64"),
        ({X: np.zeros((1, 3), np.int32), Y: np.zeros(1)}, "same parts"),
    ],
)
def test_rows_that_would_be_stored_wrongly_are_refused(later, message):
    with Spool() as spool:
        spool.append({X: np.zeros((2, 3), np.int32)})
        with pytest.raises(DataError, match=message):
            spool.append(later)


def test_ids_do_not_depend_on_arrival_and_patterns_are_broken_up():
    rows = {X: np.arange(2000.0), Y: np.arange(2000) % 2, ("labels_mask", None): objects(map(str, range(2000)))}

    def numbered(source):
        chunks = list(distribute(batches(source, 300), 7, 1, 2))
        assert all((chunk.ids % 2 == worker).all() and 0.4 < chunk.rows[Y].mean() < 0.6 for worker, chunk in chunks)
        return {i: x for _, chunk in chunks for i, x in zip(chunk.ids, chunk.rows[X], strict=True)}

    first = numbered(rows)
    assert sorted(first) == list(range(7, 2007))
    assert sorted(first.values()) == list(range(2000))
    assert numbered(take(rows, np.random.default_rng(0).permutation(2000))) == first


def test_pairs_and_datasets_become_the_same_rows():
    x, y = np.random.default_rng(0).random((200, 3)), np.arange(200)
    forms = [
        list(zip(x, y, strict=True)),
        list(zip(x.tolist(), y.tolist(), strict=True)),
        [(tuple(a), b) for a, b in zip(x.tolist(), y.tolist(), strict=True)],
        list(zip(torch.tensor(x, requires_grad=True), torch.tensor(y), strict=True)),
        [DataSet(x[:150], y[:150]), DataSet(x[:0], y[:0]), DataSet(torch.tensor(x[150:]), y[150:].tolist())],
    ]
    for elements in forms:
        chunks = list(from_elements(elements, Form()))
        np.testing.assert_array_equal(np.concatenate([c[X] for c in chunks]), x.astype(np.float32), strict=True)
        np.testing.assert_array_equal(np.concatenate([c[Y] for c in chunks]), y, strict=True)


def test_nest_inverts_flatten():
    a, b = np.zeros((2, 1)), np.ones(2)
    multi = nest(flatten(MultiDataSet([a, b], [a, b], labels_mask=[a, None])))
    assert isinstance(multi, MultiDataSet)
    assert (multi.features[1] is b, multi.labels_mask[1], multi.features_mask) == (True, None, None)
    assert nest(flatten(DataSet({"ids": a}, b))).features == {"ids": a}


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ("part-0.npz", "expected a DataSet"),
        ((1, 2, 3), "expected a DataSet"),
        (DataSet(np.zeros((3, 2)), np.zeros(4)), "features has 3, labels has 4"),
        (DataSet(np.zeros((1, 2)), 4), "labels is a single value"),
        (([1.0, None], 1), "features holds a null"),
        (([1.0], "cat"), "labels is not an array of numbers"),
    ],
)
def test_bad_elements_are_named(element, message):
    with pytest.raises(DataError, match=message):
        list(from_elements([element], Form()))


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_an_encrypted_spool_has_no_plain_data_on_the_disk(is_encrypted):
    rows = {X: np.frombuffer(b"a secret" * 80, np.int64).reshape(10, 8), Y: objects(["a secret"] * 10)}
    with Spool(Scratch(is_encrypted=is_encrypted)) as spool:
        spool.append(rows)
        assert spool.read(np.array([3]))[Y][0] == "a secret"
        stored = [os.pread(file.fileno(), 1 << 20, 0) for file in (spool._records, spool._objects)]
    assert [b"a secret" in content for content in stored] == [not is_encrypted] * 2
    assert (stored[0][:64] == stored[0][80:144]) != is_encrypted
