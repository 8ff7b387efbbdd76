import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from sharedtraining import SparkNetwork
from sharedtraining.cli import evaluate, predict, train
from sharedtraining.spark import cluster
from tests.support import DIGITS_CSV, ROOT

CONFIG = """
output = "out"
epochs = 8
{top}
[data]
train = "{file}"
{data}
[model]
name = "mlp"
sizes = [2, 16, {outputs}]
[optimizer]
name = "Adam"
lr = 0.05
[master]
num_workers = 2
batch_size_per_worker = 16
{master}
"""
ROWS = [(f"{i % 3 + i / 1000:.3f}", f"{i % 7}", ["ant", "bée", "cat"][i % 3]) for i in range(150)]


def text(rows=ROWS, separator=",", header=("width", "height", "label")):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def configure(directory, content=None, file="data.csv", top="", data="", master="", outputs=3):
    directory.mkdir(exist_ok=True)
    if content is not None:
        (directory / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    (directory / "job.toml").write_text(CONFIG.format(file=file, top=top, data=data, master=master, outputs=outputs))
    return ["--config", str(directory / "job.toml")]


def trained_weights(directory, *arguments, **options):
    train.main(configure(directory, *arguments, **options))
    return torch.load(directory / "out/model.pt")


def test_train_evaluate_and_predict_with_class_names(spark, tmp_path, capsys):
    config = configure(tmp_path, text(), top="validate = true")
    train.main(config)
    printed = capsys.readouterr()
    assert "Held-out accuracy: 100.00%" in printed.out
    assert "validation loss" in printed.err
    assert json.loads((tmp_path / "out/model.json").read_text())["classes"] == ["ant", "bée", "cat"]
    evaluate.main([*config, "--data", str(tmp_path / "data.csv")])
    assert re.search("accuracy: 100.00%.* on 150 examples", capsys.readouterr().out)
    (tmp_path / "new.csv").write_text("zip,Height,width\n007,3,2.05\n010,3,0.05\n")
    predict.main([*config, "--data", str(tmp_path / "new.csv"), "--output", str(tmp_path / "predicted")])
    table = pq.read_table(tmp_path / "predicted", columns=["zip", "prediction"])
    assert table.to_pydict() == {"zip": ["007", "010"], "prediction": ["cat", "ant"]}


def test_files_as_people_save_them_give_the_same_model(spark, tmp_path):
    expected = trained_weights(tmp_path / "clean", text())
    german = [(width.replace(".", ","), *rest) for width, *rest in ROWS]
    variants = [
        ("\ufeff" + text(header=(" WIDTH", "Height ", "Label")).replace("\n", "\r\n") + ",,\r\n\r\n", ""),
        (text([(*row[:2], f'" {row[2]}"', "") for row in ROWS[::-1]], header=("width", "height", "label", "")), ""),
        ("Insects\n" + text([(*ROWS[1][:2], "be\u0301e"), ROWS[0], *ROWS[2:]], "\t"), ""),
        (
            ("Insects, 2024\n\n" + text(german, ";")).encode("cp1252"),
            "csv = { separator = ';', decimal_mark = ',', encoding = 'cp1252', skip_rows = 2 }",
        ),
    ]
    for index, (content, options) in enumerate(variants):
        torch.testing.assert_close(
            trained_weights(tmp_path / str(index), content, data=options), expected, atol=0, rtol=0
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text(separator=":"), "no column 'label'.*separator ','.*skip_rows 0"),
        (text([*ROWS[:9], ("1", "2", '"ant'), *ROWS[9:]]), "line 11 of .* opens a quote"),
        (text().encode("cp1252"), "encoding 'utf-8'"),
        (text([*ROWS, ('"1,5"', "2", "ant")]), "column 'width'.*'1,5'.*decimal_mark"),
        (text([*ROWS, ("1", "2")]), "Expected 3 columns, got 2"),
        (text([*ROWS, ("", "2", "ant")] * 2), "column 'width' holds a null"),
        (text([*ROWS, ("1", "2", "Ant")]), "both 'Ant' and 'ant'"),
        (text([("1", "2", "0"), ("1", "2", "Total")]), "mixes numbers with text such as 'Total'"),
        (text(header=("width", "width", "label")), "more than one column 'width'"),
        (text([]), "empty"),
    ],
    ids=range(10),
)
def test_an_unclear_file_is_refused_with_the_cause(spark, tmp_path, content, message):
    with pytest.raises(SystemExit, match=message):
        train.main(configure(tmp_path, content, data="holdout = 0"))
    assert not (tmp_path / "out").exists()


def test_regression_from_parquet(spark, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(globals(), "CONFIG", CONFIG.replace("epochs = 8", "epochs = 30"))
    pq.write_table(
        pyarrow.table(
            {"a": range(200), "b": [i / 100 for i in range(200)], "c": [1.0] * 200, "y": [i / 50 for i in range(200)]}
        ),
        tmp_path / "d.parquet",
    )
    train.main(
        configure(
            tmp_path,
            None,
            "d.parquet",
            "task = 'regression'",
            "label = 'y'\nfeatures = ['b', 'c']",
            "name = 'ParameterAveragingTrainingMaster'\n[scheduler]\nname = 'CosineAnnealingLR'\nT_max = 30",
            1,
        )
    )
    assert float(re.search(r"R2 ([\d.]+)", capsys.readouterr().out)[1]) > 0.98


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("epochs", "epoch"), "unknown key 'epoch' in the top of the config; did you mean 'epochs'"),
        (("num_workers", "num_worker"), r"unknown key 'num_worker' in \[master\]; did you mean 'num_workers'"),
        (("lr =", "rate ="), r"unknown key 'rate' in \[optimizer\]"),
        (("sizes", "size"), r"unknown key 'size' in \[model\]"),
        (('"Adam"', '"adam"'), "did you mean 'Adam'"),
        (("epochs = 8", "epochs = '8'"), "epochs has the wrong type"),
        (("[data]", "[data]\ncsv.seperator = ';'"), r"'seperator' in \[data.csv\]"),
        (("[master]", "[master]\ntransport.prot = 1"), r"'prot' in \[master.transport\]"),
        (("[master]", "[master]\nthreshold_algorithm = { name = 'FixedThreshold', threshold = 0 }"), "above 0"),
        (('output = "out"', ""), "'output' is missing"),
        (("[data]", "[data"), "cannot read .*job.toml"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, change, message):
    config = configure(tmp_path)
    Path(config[1]).write_text(Path(config[1]).read_text().replace(*change))
    with pytest.raises(SystemExit, match=message):
        train.main(config)


def test_the_demo_runs_from_a_wheel_outside_the_checkout_and_plain_pytorch_loads_its_weights(tmp_path, monkeypatch):
    for name in ("sharedtraining", "conf", "jobs", "examples/digits"):
        shutil.copytree(ROOT / name, tmp_path / ("source" if name == "sharedtraining" else "run") / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, tmp_path / "source"], check=True
    )
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    command = ["spark-submit", "--master", "local[2]", "jobs/train.py", "--config", "conf/digits.toml"]
    printed = subprocess.run(command, cwd=tmp_path / "run", capture_output=True, text=True, check=True).stdout
    assert "epoch 40/40 (100%), loss" in printed
    assert list((tmp_path / "site").glob("sharedtraining/encoding/__pycache__/*.nbi"))
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 96
    assert float(re.search(r"([\d.]+) times fewer", printed)[1]) > 80  # With the first steps' gradients.

    def block(inputs):
        return nn.Linear(inputs, 512), nn.ReLU(), nn.Identity()

    plain = nn.Sequential(*block(64), *block(512), nn.Linear(512, 10))
    plain.load_state_dict(torch.load(tmp_path / "run/output/digits/model.pt"))
    table = torch.tensor([list(map(float, row)) for row in list(csv.reader(DIGITS_CSV.read_text().splitlines()))[1:]])
    assert (plain(table[:, :-1]).argmax(1) == table[:, -1]).float().mean() > 0.98


def test_a_daily_job_neither_publishes_yesterdays_model_nor_forgets_it(spark, tmp_path):
    yesterday = trained_weights(tmp_path, text(), top="checkpoint_dir = 'monday'")
    for today, message in [(text().replace("ant", "zebra"), "its classes"), (text(ROWS[9:]), "its data differs")]:
        with pytest.raises(SystemExit, match=f"another run: {message}.*warm_start"):
            trained_weights(tmp_path, today, top="checkpoint_dir = 'monday'")
    warm = trained_weights(tmp_path, None, top="warm_start = 'monday'\nmax_steps = 1")
    torch.testing.assert_close(warm, yesterday, atol=0.2, rtol=0)


def test_an_output_that_would_be_lost_is_refused_before_training(spark, tmp_path, monkeypatch):
    config = configure(tmp_path, text())
    monkeypatch.setattr(SparkNetwork, "fit", None)
    (tmp_path / "out").touch()
    with pytest.raises(SystemExit, match=r"cannot write .*out/"):
        train.main(config)
    setting = cluster.setting
    for sign in ({"spark.submit.deployMode": "cluster"}, {"spark.kubernetes.submitInDriver": "true"}):
        monkeypatch.setattr(cluster, "setting", lambda *asked, sign=sign: sign.get(asked[1]) or setting(*asked))
        with pytest.raises(SystemExit, match=r"cluster deploy mode.* output \(out\)"):
            train.main(config)
