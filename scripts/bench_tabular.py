"""`model=tabular` beside default CatBoost and scikit-learn's boosting, on held-out rows.

    python scripts/bench_tabular.py FOLDER [--only NAME ...] [--peers peers.json] [OVERRIDE ...]

FOLDER has the tables of `UNSEEN` as Rdatasets publishes them, each as NAME.csv, and for each of
`TUNED_ON` a folder with train.csv and test.csv. A few more tables are made from scikit-learn's
bundled and synthetic data. Every contender gets all of train.csv, and each is scored here, from its
predictions for test.csv.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from benchmarks.processes import measure
from sklearn import datasets, metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

TASKS = {"1 - AUC": "binary", "RMSE": "regression", "log loss": "classification"}
PEERS = ("CatBoost", "scikit-learn")
Errors = dict[str, float]


class Table(NamedTuple):
    target: str
    error: str
    dates: tuple[str, ...] = ()
    """The columns that the peers get as numeric parts."""
    day_first: bool = False


UNSEEN = {
    "attrition": Table("Attrition", "1 - AUC"),
    "credit_data": Table("Status", "1 - AUC"),
    "lending_club": Table("Class", "1 - AUC"),
    "mlc_churn": Table("churn", "1 - AUC"),
    "hpc_data": Table("class", "log loss"),
    "Computers": Table("price", "RMSE"),
    "CPS1988": Table("wage", "RMSE"),
    "deliveries": Table("time_to_delivery", "RMSE"),
    "diamonds": Table("price", "RMSE"),
    "SaratogaHouses": Table("price", "RMSE"),
}
"""No default was chosen with these. Tuning on them would spoil the figure."""
TUNED_ON = {
    "telco": Table("Churn", "1 - AUC"),
    "adult": Table("income", "1 - AUC"),
    "bank": Table("y", "1 - AUC"),
    "credit": Table("default", "1 - AUC"),
    "mammography": Table("label", "1 - AUC"),
    "wine": Table("quality", "RMSE"),
    "insurance": Table("charges", "RMSE"),
    "concrete": Table("strength", "RMSE"),
    "ames": Table("SalePrice", "RMSE"),
    "california": Table("median_house_value", "RMSE"),
    "bike": Table("cnt", "RMSE", ("dteday",)),
    "taxis": Table("fare", "RMSE", ("pickup", "dropoff")),
    "pollution": Table("pm2.5", "RMSE"),
    "air": Table("CO(GT)", "RMSE", ("Date",), day_first=True),
}


def thresholds() -> tuple[np.ndarray, np.ndarray]:
    """Five classes from cuts on four of twelve columns, as suits trees. A tenth are noise."""
    random = np.random.default_rng(1)
    x = random.normal(size=(4000, 12))
    x[:, 3] = np.exp(2 * x[:, 3])
    y = (x[:, 0] > 0.3) + 2 * ((x[:, 1] > -0.5) & (x[:, 3] < 2)) + (x[:, 2] > 1)
    return x, np.where(random.random(len(y)) < 0.1, random.integers(0, 5, len(y)), y)


def clusters() -> tuple[np.ndarray, np.ndarray]:
    return datasets.make_classification(
        6000, 24, n_informative=8, n_classes=6, flip_y=0.05, random_state=1
    )


MADE = {
    "digits": ("log loss", lambda: datasets.load_digits(return_X_y=True)),
    "iris": ("log loss", lambda: datasets.load_iris(return_X_y=True)),
    "cultivars": ("log loss", lambda: datasets.load_wine(return_X_y=True)),
    "cancer": ("log loss", lambda: datasets.load_breast_cancer(return_X_y=True)),
    "clusters": ("log loss", clusters),
    "thresholds": ("log loss", thresholds),
    "diabetes": ("RMSE", lambda: datasets.load_diabetes(return_X_y=True)),
    "friedman": ("RMSE", lambda: datasets.make_friedman1(2000, 20, noise=1, random_state=1)),
}


def make(name: str, given: Path, folder: Path) -> Table:
    """Writes a table's train.csv and test.csv."""
    if table := UNSEEN.get(name):
        frame = pd.read_csv(given / f"{name}.csv").drop(columns="rownames")
    else:
        table, (x, y) = Table("y", MADE[name][0]), MADE[name][1]()
        frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
    classes = None if table.error == "RMSE" else frame[table.target]
    parts = train_test_split(frame, test_size=0.2, random_state=0, stratify=classes)
    folder.mkdir()
    for split, part in zip(("train", "test"), parts, strict=True):
        part.to_csv(folder / f"{split}.csv", index=False)
    return table


def errors_of(table: Table, truth: pd.Series, predicted: np.ndarray, classes: list[str]) -> Errors:
    if table.error == "RMSE":
        return {"RMSE": float(metrics.root_mean_squared_error(truth, predicted))}
    ids = [classes.index(label) for label in truth.astype(str)]
    errors = {"log loss": float(-np.log(predicted[np.arange(len(ids)), ids].clip(1e-15)).mean())}
    if table.error == "1 - AUC":
        errors["1 - AUC"] = 1 - float(metrics.roc_auc_score(np.equal(ids, 1), predicted[:, 1]))
    return errors


def peer_errors(table: Table, folder: Path) -> dict[str, Errors]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    train, test = (pd.read_csv(folder / f"{s}.csv", na_values=" ") for s in ("train", "test"))
    x = pd.concat([train, test], ignore_index=True).drop(columns=table.target)
    for name in table.dates:
        when = pd.to_datetime(x.pop(name), format="mixed", dayfirst=table.day_first)
        x[name] = (when - when.min()).dt.total_seconds()
        for part in ("year", "month", "day", "day_of_week", "hour"):
            x[f"{name} {part}"] = getattr(when.dt, part)
    words = list(x.select_dtypes(exclude="number"))
    x[words] = x[words].fillna("").astype(str)
    # scikit-learn takes at most 255 categories. Any more are an identifier's.
    few = x.drop(columns=[name for name in words if x[name].nunique() > 255])
    few = few.astype({name: "category" for name in words if name in few})
    quiet = {"cat_features": words, "verbose": 0, "allow_writing_files": False}
    quiet["thread_count"] = int(os.environ.get("OMP_NUM_THREADS", -1))
    boosting = {"categorical_features": "from_dtype", "random_state": 0}
    if is_number := table.error == "RMSE":
        models = CatBoostRegressor(**quiet), HistGradientBoostingRegressor(**boosting)
    else:
        models = CatBoostClassifier(**quiet), HistGradientBoostingClassifier(**boosting)
    y, errors = train[table.target] if is_number else train[table.target].astype(str), {}
    for name, model, inputs in zip(PEERS, models, (x, few), strict=True):
        model.fit(inputs[: len(train)], y)
        predicted = (model.predict if is_number else model.predict_proba)(inputs[len(train) :])
        classes = [] if is_number else list(model.classes_)
        errors[name] = errors_of(table, test[table.target], predicted, classes)
    return errors


def own_errors(table: Table, folder: Path, run: Path, overrides: list[str]) -> tuple[Errors, str]:
    """Also gives the seconds that `runner train` took, on the clock and on the CPU."""
    runner = [sys.executable, "-m", "runner"]
    data = [f'data.path="{folder / "train.csv"}"', f'data.target="{table.target}"']
    words = ["model=tabular", "data=table", *data, f"task={TASKS[table.error]}", *overrides]
    if folder.name in TUNED_ON:  # Their test rows are random ones, also in a time series.
        words.append("allow=[split_in_time]")
    took = measure([*runner, "train", *words, f"run.dir={run.name}"], run.parent)
    seconds = f"{took.seconds:.0f} | {took.cpu_seconds:.0f}"
    measure([*runner, "predict", run.name, folder / "test.csv", "-o", f"{run}.csv"], run.parent)
    found, truth = pd.read_csv(f"{run}.csv"), pd.read_csv(folder / "test.csv")[table.target]
    if table.error == "RMSE":
        return errors_of(table, truth, found["prediction"].to_numpy(), []), seconds
    classes = json.loads((run / "preprocessing.json").read_text())["classes"]
    shares = found[[f"probability_{label}" for label in classes]].to_numpy()
    return errors_of(table, truth, shares, classes), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="has the tables")
    parser.add_argument("overrides", nargs="*", help="more words for `runner train`")
    parser.add_argument("--only", nargs="+", choices=[*UNSEEN, *TUNED_ON, *MADE], metavar="NAME")
    parser.add_argument("--peers", type=Path, help="a JSON file that keeps the peers' errors")
    args = parser.parse_intermixed_args()
    peers = json.loads(args.peers.read_text()) if args.peers and args.peers.exists() else {}
    print("| Table | Error | `runner` | CatBoost | scikit-learn | To CatBoost | Seconds | CPU s |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for group in (UNSEEN, TUNED_ON, MADE):
            ratios: list[list[float]] = []
            for name in (name for name in args.only or group if name in group):
                folder = (args.folder if name in TUNED_ON else Path(scratch)).absolute() / name
                table = TUNED_ON.get(name) or make(name, args.folder, folder)
                run = Path(scratch, f"{name}-run")
                own, seconds = own_errors(table, folder, run, args.overrides)
                if name not in peers:
                    peers[name] = peer_errors(table, folder)
                    if args.peers:
                        args.peers.write_text(json.dumps(peers, indent=1))
                for kind in sorted(own):
                    errors = [own[kind], *(peers[name][peer][kind] for peer in PEERS)]
                    if kind == table.error:
                        ratios.append([error / errors[1] for error in errors])
                    cells = [name, kind, *(f"{error:.5g}" for error in errors)]
                    cells += [f"{errors[0] / errors[1]:.3f}", seconds]
                    print(f"| {' | '.join(cells)} |", flush=True)
            if ratios:
                means = [f"{statistics.geometric_mean(r):.3f}" for r in zip(*ratios, strict=True)]
                print(f"| **Geometric mean** | To CatBoost | {' | '.join(means)} | | | |")


if __name__ == "__main__":
    main()
