import json
import tracemalloc

import numpy as np
import pytest
import torch

import runner
from runner.common import findings
from runner.data.arrays import ArrayPreprocessing, files, load_arrays
from runner.errors import DataError, RunnerWarning

pytestmark = pytest.mark.filterwarnings("error")
NEEDS_LANGUAGE = pytest.mark.needs("language")
X, Y = np.arange(150.0).reshape(50, 3) * 7, np.arange(50) % 2
WHOLE = {"val": 0}


@pytest.fixture(params=["npz", "folder"])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 64)

    def save(name="data", /, **arrays):
        if request.param == "npz":
            np.savez_compressed(tmp_path / name, **arrays)
            return tmp_path / f"{name}.npz"
        (tmp_path / name).mkdir()
        for key, array in arrays.items():
            np.save(tmp_path / name / key, array)
        return tmp_path / name

    return save


def everything(data):
    return data.take(torch.arange(len(data)))


@pytest.mark.parametrize("x", [X, X.astype(">f4"), X.astype("u2"), np.asfortranarray(X)])
def test_without_scaling_values_are_used_as_they_are(save, x):
    path = save(X=x, y=Y[:, None] * 1.0, sample_weight=Y + 1)
    splits = load_arrays(path, scale=False, split=WHOLE)
    batch = everything(splits.train)
    assert [value.dtype for value in batch] == [torch.float32, torch.int64, torch.float32]
    assert [value.tolist() for value in batch] == [X.tolist(), Y.tolist(), (Y + 1).tolist()]
    assert (splits.outputs, splits.classes) == (2, ["0", "1"])


def test_splits_are_stratified_and_disjoint(save):
    splits = load_arrays(save(x=X, y=(np.arange(50) < 10) * 1), scale=False, split={"test": 0.2})
    assert [everything(data)[1].sum() for data in splits.values()] == [6, 2, 2]
    assert sorted(torch.cat([everything(d)[0][:, 0] for d in splits.values()])) == list(X[:, 0])


def test_given_splits_are_kept(save):
    path = save(x_train=X, y_train=Y, valid_x=X[:3], valid_y=Y[:3], x_test=X[:4], y_test=Y[:4])
    assert [len(data) for data in load_arrays(path).values()] == [50, 3, 4]


def test_unused_arrays_are_named(save):
    with pytest.warns(RunnerWarning, match="not used: wieghts, x_test"):
        assert load_arrays(save(x=X, y=Y, wieghts=Y, x_test=X)).test is None


def test_class_ids_with_gaps_are_not_renumbered(save):
    with pytest.warns(RunnerWarning, match="3 outputs, of which 1 never occur"):
        splits = load_arrays(save(x=X, y=Y + 1), split=WHOLE)
    assert everything(splits.train)[1].tolist() == (Y + 1).tolist()


def test_whole_amounts_are_not_taken_for_classes(save):
    with pytest.raises(findings.CheckError, match="(?s)task=regression.*quantity_as_classes"):
        load_arrays(save(x=X, y=X[:, 0].astype(int)))


@pytest.mark.parametrize("kind", ["U", "S"])
def test_text_labels_become_ids_and_keep_their_names(save, kind):
    splits = load_arrays(save(x=X, y=np.array(["yes", "no"], kind)[Y]), split=WHOLE)
    assert splits.classes == ["no", "yes"]
    assert everything(splits.train)[1].tolist() == (1 - Y).tolist()
    with pytest.raises(DataError, match="'Yes' in row 1.*Did you mean 'yes'"):
        splits.preprocessing.labelled(save("new", x=X[:2], y=["no", "Yes"]))


@pytest.mark.needs("language")
@pytest.mark.parametrize(
    ("task", "y", "outputs", "dtype"),
    [
        ("regression", X[:, 0] + 0.5, 1, torch.float32),
        ("regression", X.astype(int), 3, torch.float32),
        ("multilabel", X % 2 == 0, 3, torch.float32),
        pytest.param("language", X.astype("i2") % 5, 5, torch.int64, marks=NEEDS_LANGUAGE),
        ("other", X.astype("i2"), None, torch.int64),
    ],
)
def test_each_task_gets_its_targets_unchanged(save, task, y, outputs, dtype):
    splits = load_arrays(save(x=X % 3, y=y), task=task, scale=False, split=WHOLE)
    targets = everything(splits.train)[1]
    assert (splits.outputs, targets.dtype, splits.target_mean) == (outputs, dtype, None)
    assert np.array_equal(targets, y.reshape(50, -1))


@pytest.mark.needs("language")
@NEEDS_LANGUAGE
def test_a_vocabulary_covers_ids_that_are_only_inputs(save):
    path = save(x=[[7, 1]] * 5, y=[[1, 2]] * 5)
    assert load_arrays(path, task="language").outputs == 8


def test_integer_inputs_become_floats_unless_they_are_ids(save):
    path = save(x=X.astype(int), y=Y)
    with findings.recording() as found:
        assert load_arrays(path).train[0][0].dtype == torch.float32
    assert "data.dtype=int64" in found[0][1]
    ids = everything(load_arrays(path, dtype="int64", split=WHOLE).train)[0]
    assert (ids.dtype, ids.tolist()) == (torch.int64, X.tolist())
    with pytest.raises(DataError, match="0.5 in row 0.*does not fit int64"):
        load_arrays(save("halves", x=X + 0.5, y=Y), dtype="int64")


def test_columns_and_targets_are_scaled_by_the_training_rows(save):
    rng = np.random.default_rng(0)
    x = rng.normal([1.7e9, 0, 5], [3, 1e-4, 0], (50, 3))
    y = np.stack([np.arange(50.0), rng.normal(1e9, 2, 50)], 1)
    splits = load_arrays(save(x=x, y=y), task="regression")
    rows = everything(splits.train)[1][:, 0].long()
    expected = (x - x[rows].mean(0)) / np.r_[x[rows].std(0)[:2], 1]
    for data in splits.values():
        inputs, targets = everything(data)
        np.testing.assert_allclose(inputs, expected[targets[:, 0].long()], atol=1e-5)
        assert np.array_equal(targets, y[targets[:, 0].long()])
    np.testing.assert_allclose(splits.target_mean, y[rows].mean(0))
    np.testing.assert_allclose(splits.target_std, y[rows].std(0))


@pytest.mark.parametrize(
    ("shape", "units", "over"),
    [
        ((20, 3), [1, 100, 1e4], (0, 1)),
        ((2, 3), [1, 100, 1e4], (0, 1)),
        ((3, 20), [[1], [100], [1e4]], (0, 2)),
        ((2, 16, 16), [[[1]], [[100]]], (0, 2, 3)),
        ((16, 16, 3), 100, None),
    ],
)
def test_sequences_and_images_are_scaled_by_channel_or_whole(save, shape, units, over):
    x = np.random.default_rng(0).normal(3, 1, (50, *shape)) * units
    expected = (x - x.mean(over, keepdims=True)) / x.std(over, keepdims=True)
    inputs = everything(load_arrays(save(x=x, y=Y), split=WHOLE).train)[0]
    np.testing.assert_allclose(inputs, expected, atol=1e-5)


def test_padding_stays_zero(save):
    x = np.random.default_rng(0).normal(300, 100, (50, 10, 2))
    x[::2, 7:] = 0
    inputs = everything(load_arrays(save(x=x, y=Y), split=WHOLE).train)[0]
    np.testing.assert_allclose(inputs, x / np.sqrt((x**2).mean()), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X % 2 == 0, {}),
        (np.random.default_rng(0).random((50, 4, 4)), {}),
        (X, {"task": "other"}),
        (X, {"task": "regression", "scale": "targets"}),
    ],
)
def test_inputs_that_are_not_to_be_scaled(save, x, options):
    inputs = everything(load_arrays(save(x=x, y=Y), split=WHOLE, **options).train)[0]
    assert np.array_equal(inputs, x.astype(np.float32))


def test_a_run_predicts_and_exports_in_the_units_of_the_file(project):
    x = np.random.default_rng(0).uniform([50, 0], [250, 1e-3], (200, 2))
    np.savez("a.npz", x=x, y=(y := 1e5 + 2000 * x[:, 0] + 1e8 * x[:, 1]))
    words = "data=arrays data.path=a.npz task=regression optimizer.lr=0.02 run.dir=r"
    assert runner.train(words.split(), quiet=True).metrics["val/r2"] > 0.98
    predicted = [row["prediction"] for row in runner.load("r").predict(x[:5])]
    np.testing.assert_allclose(predicted, y[:5], rtol=0.1)
    runner.export("r", "m.pt2", predictions=True, quiet=True)
    exported = torch.export.load("m.pt2").module()(torch.from_numpy(x[:5]).float())
    np.testing.assert_allclose(exported[:, 0], predicted, rtol=1e-5)


def test_copies_stay_in_one_split(save):
    x = np.random.default_rng(0).normal(size=(50, 3))
    splits = load_arrays(save(x=np.r_[x, x], y=np.r_[Y, Y]))
    train, val = (set(everything(data)[0][:, 0].tolist()) for data in splits.values())
    assert (len(train), len(val), train & val) == (40, 10, set())


def with_value(array, value):
    array = array.astype(float)
    array[37] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": with_value(X, np.nan)}, "nan in row 37"),
        ({"x": with_value(X, 1e300)}, "row 37.*does not fit float32"),
        ({"y": with_value(Y, np.inf)}, "inf in row 37"),
        ({"y": with_value(Y, 0.5)}, "row 37 is 0.5.*task=regression"),
        ({"y": X[:, 0]}, "looks like a quantity.*task=regression"),
        ({"y": Y * 2 - 1}, r"-1 in row 0.*astype\(str\)"),
        ({"y": Y * 10**12}, "the limit is 100,000"),
        ({"y": Y * 0}, "only the class '0'"),
        ({"y": np.eye(2)[Y]}, "argmax.*task=multilabel"),
        ({"y": Y[:-1]}, r"\(50, 3\), but .* \(49,\)"),
        ({"y": Y.astype(object)}, "Python objects"),
        ({"x": X.astype(str)}, "use data=table"),
        ({"x": X[:0]}, "holds no samples"),
        ({"weights": with_value(Y, -1)}, "row 37. A weight can't be negative"),
        ({"weights": X}, "one weight a row"),
        ({"x_val": X}, "lacks 'y_val'"),
        ({"x_val": X[:, :2], "y_val": Y}, r"\(50, 2\), but the model takes \(N, 3\)"),
        ({"x_val": X, "y_val": Y.astype(str)}, "not real numbers"),
        ({"x_train": X}, "both 'x' and 'x_train'"),
    ],
)
def test_bad_arrays_are_explained(save, arrays, message):
    with pytest.raises(DataError, match=message):
        load_arrays(save(**{"x": X, "y": Y} | arrays))


def test_bad_files_are_explained(tmp_path):
    path = tmp_path / "data.npz"
    with pytest.raises(DataError, match="does not exist"):
        load_arrays(path)
    np.savez(path, X, Y)
    with pytest.raises(DataError, match="lacks 'x' and 'y'; it has arr_0, arr_1"):
        load_arrays(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match="cut short"):
        load_arrays(path)
    path.write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match="use data=table"):
        load_arrays(path)


def test_a_folder_is_never_copied_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 2**16)
    x = np.ones((500, 2000))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x)
    tracemalloc.start()
    try:
        batch = load_arrays(tmp_path, task="regression").train.take(torch.arange(4))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4 and batch[1].dtype == torch.float32


def test_the_fingerprint_follows_the_values(save, tmp_path):
    np.savez(tmp_path / "plain.npz", y=Y, x=X)
    fingerprint = load_arrays(tmp_path / "plain.npz").fingerprint
    assert load_arrays(save(x=X, y=Y)).fingerprint == fingerprint
    assert load_arrays(save("other", x=with_value(X, 1), y=Y)).fingerprint != fingerprint


def test_a_saved_description_reads_new_arrays(save, tmp_path):
    path = save(x=X, y=Y)
    description = json.loads(json.dumps(load_arrays(path, split=WHOLE).preprocessing.describe()))
    saved = ArrayPreprocessing.from_description(description)
    np.save(tmp_path / "new.npy", X)
    for source in (path, tmp_path / "new.npy"):
        batches = list(saved.inputs(source, 48))
        values = torch.cat([batch.values for batch in batches])
        np.testing.assert_allclose(values, (X - X.mean(0)) / X.std(0), atol=1e-6)
        assert batches[1].keys == {"row": [48, 49]}
    assert everything(saved.labelled(path))[1].tolist() == Y.tolist()
    with pytest.raises(DataError, match="the id 2, but the model's are 0 to 1"):
        saved.labelled(save("more", x=X, y=Y + 1))


def test_a_shape_and_a_dtype_are_enough_to_predict(tmp_path):
    np.save(tmp_path / "new.npy", X)
    (batch,) = ArrayPreprocessing([None], torch.int64).inputs(tmp_path / "new.npy", 64)
    assert (batch.values.dtype, batch.values.tolist()) == (torch.int64, X.tolist())
    with pytest.raises(DataError, match=r"takes \(N, 50, 3\). For one sample, save x\[None\]"):
        next(ArrayPreprocessing((50, 3)).inputs(tmp_path / "new.npy", 64))


def test_a_model_that_takes_scaled_inputs_for_ids_stops(project):
    np.savez("a.npz", x=np.c_[np.arange(50), X[:, 0]], y=Y)
    project.write(
        "ids.py",
        """
import torch

class Net(torch.nn.Embedding):
    def __init__(self):
        super().__init__(50, 2)

    def forward(self, x):
        return super().forward(x[:, 0].long())
""",
    )
    words = ["data=arrays", "data.path=a.npz", "model._target_=ids.Net", "trainer.steps=1"]
    with pytest.raises(findings.CheckError, match="(?s)data.scale=targets.*scaled_ids"):
        runner.train(words, quiet=True)
    assert runner.train([*words, "data.scale=targets"], quiet=True).steps == 1


@pytest.mark.parametrize(
    ("y", "task", "checks"),
    [
        (np.where(np.arange(50) % 10, np.arange(50) / 7, -999), "regression", ["missing_code"]),
        (np.arange(50) * 20.0 - 999, "regression", []),
        (np.resize(["yes", "Yes", "no"], 50), "classification", ["label_case"]),
        (np.resize(["a", "A", "b"], 50), "classification", []),
    ],
)
def test_codes_and_labels_in_two_cases_stop(save, y, task, checks):
    with findings.recording() as found:
        load_arrays(save(x=X, y=y), task=task)
    assert [check for check, _ in found if check] == checks


@pytest.mark.parametrize("shape", [(), (3,), (1, 8, 8)])
def test_new_arrays_in_another_unit_stop(save, shape):
    x = np.random.default_rng(0).random((50, *shape))
    reader = load_arrays(save(x=x, y=Y)).preprocessing
    reader = ArrayPreprocessing.from_description(reader.describe())
    for factor in (1 / 255, 0.5, 2, 255):
        with findings.recording() as found:
            list(reader.inputs(save(f"times{int(factor * 10)}", x=x * factor), 50))
        assert [check for check, _ in found if check] == ["other_unit"] * (factor not in (0.5, 2))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_column_that_counts_sorted_rows_stops(save, is_sorted):
    random = np.random.default_rng(0)
    x, y = np.column_stack([random.random(200), np.arange(200)]), random.integers(2, size=200)
    with findings.recording() as found:
        load_arrays(save(x=x, y=np.sort(y) if is_sorted else y))
    assert [check for check, _ in found if check] == ["row_number"] * is_sorted
