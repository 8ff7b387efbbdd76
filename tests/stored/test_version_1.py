"""What the first release stored still opens. The files in `v1/` are never made anew: they stand for users' disks."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

from sharedtraining import (
    AdaptiveThreshold,
    EarlyStopping,
    Files,
    ResidualClipping,
    SharedTrainingMaster,
    SparkNetwork,
    TransportConfig,
)
from sharedtraining.cli import models, saved
from sharedtraining.ml import TorchClassificationModel, TorchClassifier, TorchRegressionModel, Word2Vec
from tests.support import STORED


def points(spark):
    columns = ["array(sin(id), cos(id)) as features", "sin(id) as a", "cos(id) as b", "id % 2 as c"]
    return spark.range(0, 240, 1, 2).selectExpr(*columns, "double(sin(id) > 0) as label")


def test_estimators_and_their_models(spark):
    data = points(spark).coalesce(1)
    classified = TorchClassificationModel.load(str(STORED / "classification-model")).transform(data).head(3)
    assert [row.probability[1] for row in classified] == pytest.approx([0.8095264, 0.9998769, 0.9999173], rel=1e-5)
    regressed = TorchRegressionModel.load(str(STORED / "regression-model")).transform(data).head(3)
    assert [row.prediction for row in regressed] == pytest.approx([-0.0845693, 0.8173393, 0.8879657], rel=1e-4)

    classifier = TorchClassifier.load(str(STORED / "classifier"))
    policies = {
        "threshold_algorithm": AdaptiveThreshold(),
        "residual_post_processor": ResidualClipping(),
        "steps_per_round": 1,
    }
    assert classifier.getMaster() == SharedTrainingMaster(2, 16, transport=TransportConfig(slot_timeout=20), **policies)
    assert classifier.fit(data).transform(data).where("prediction = label").count() > 230
    word2vec = Word2Vec.load(str(STORED / "word2vec"))
    assert (word2vec.getVectorSize(), word2vec.getNegative(), word2vec.master().transport.ports) == (
        8,
        3,
        range(40100, 40111),
    )


def test_exported_batches_and_the_jobs_model(spark):
    model = models.mlp([2, 4, 2])
    assert saved.load(str(STORED / "job"), model) == saved.Description(["a", "b"], ["down", "up"])
    result = SparkNetwork(spark, model).evaluate(Files(STORED / "batches"))
    assert (result.count, result.accuracy > 0.97) == (240, True)


@pytest.mark.parametrize("kind", ["frame", "rdd"])
def test_a_checkpoint_within_an_epoch_goes_on_with_exactly_the_rows_that_were_left(spark, tmp_path, kind):
    def step_fn(model, batch):
        """Its value is a tag of the rows, so an epoch's mean shows whether each was used once."""
        x = batch.features[:, :2]
        loss = nn.functional.cross_entropy(model(x), batch.labels.long())
        return (loss - loss.detach()).double() + x[:, 0].double().square().mean()

    pairs = [(np.array([np.sin(i), np.cos(i)]), float(np.sin(i) > 0)) for i in range(240)]
    data = points(spark) if kind == "frame" else spark.sparkContext.parallelize(pairs, 2)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    options = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9), "scheduler_interval": "step"}
    network = SparkNetwork(
        spark, model, step_fn=step_fn, optimizer=optimizer, master=SharedTrainingMaster(2, 12), **options
    )
    shutil.copytree(STORED / f"checkpoint-{kind}", tmp_path, dirs_exist_ok=True)
    stats = network.fit(
        data, 3, features=["a", "b", "c"], checkpoint_dir=tmp_path, validation=data, listeners=[EarlyStopping(9, 1e-6)]
    )
    assert stats.examples == 3 * 240 - 14 * 24
    assert stats.epoch_losses == pytest.approx([0.4977257591] * 3, abs=1e-9)
