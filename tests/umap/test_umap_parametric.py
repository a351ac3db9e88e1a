"""What only ParametricUMAP has."""

import copy

import pytest
import torch
from torch import nn
from umap_data import agreement, assert_compact, digits, trustworthiness

from torch_knn import ParametricUMAP


def test_the_default_encoder_generalises_at_any_scale(device):
    rows, labels = digits(device)
    rows = rows * 1e4 + 1e7
    model = ParametricUMAP(random_state=0).fit(rows[:1500])
    assert len(model.loss_history_) == 100
    assert trustworthiness(rows[:1500], model.embedding_) > 0.975
    assert agreement(model.transform(rows[1500:]), labels[1500:]) > 0.8


def test_a_copy_of_any_encoder_is_trained(device):
    images = digits(device, 400)[0].view(-1, 1, 8, 8) / 16
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    encoder = nn.Sequential(*layers, nn.Linear(288, 3)).double()
    encoder[0].bias.requires_grad_(False)
    before = copy.deepcopy(encoder.state_dict())
    model = ParametricUMAP(encoder, n_components=3, n_epochs=30, random_state=0).fit(images)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert model.encoder_[0].bias.cpu().equal(before["0.bias"])
    assert not model.encoder_.training
    assert min(model.loss_history_) < 0.7 * model.loss_history_[0]
    assert model.transform(images.cpu().numpy()).shape == (400, 3)
    with pytest.raises(ValueError, match=r"shape \(1, 8, 8\)"):
        model.transform(images.view(-1, 4, 4, 4))


@pytest.mark.parametrize("fault", ["islands", "outlier"])
def test_the_default_encoder_sees_past_large_gaps(device, fault):
    rows = digits(device, 600)[0]
    if fault == "islands":
        rows[300:] += 1000
    else:
        rows[599, 20] = 1e9
    embedding = ParametricUMAP(random_state=0).fit_transform(rows)
    assert_compact(embedding)
    assert trustworthiness(rows[:300], embedding[:300]) > 0.95


@pytest.mark.torchscript
def test_scripted_layers_train_and_frozen_ones_do_not():
    first, frozen = torch.jit.script(nn.Linear(3, 8)), nn.BatchNorm1d(8).requires_grad_(False)
    model = ParametricUMAP(nn.Sequential(first, frozen, nn.Linear(8, 2)), n_epochs=3).fit(
        torch.randn(40, 3)
    )
    assert not model.encoder_[0].weight.equal(first.weight)
    assert model.encoder_[1].running_mean.eq(0).all()


def test_a_callback_stops_training(device):
    seen = []

    def stop_at_the_third(epoch, loss):
        seen.append((epoch, loss))
        return epoch == 2

    model = ParametricUMAP(callback=stop_at_the_third).fit(torch.randn(50, 3, device=device))
    assert seen == list(enumerate(model.loss_history_))
    assert len(seen) == 3


@pytest.mark.filterwarnings("ignore:Training stops early")
@pytest.mark.parametrize(("damage", "epochs"), [(0.0, 6), (torch.nan, 4)])
def test_patience_ends_training_with_the_best_weights(device, damage, epochs):
    rows, kept = digits(device, 300)[0], []

    def ruin_after_the_third(epoch, _):
        kept.append(copy.deepcopy(model.encoder_.state_dict()))
        if epoch >= 2:
            for parameter in model.encoder_.parameters():
                parameter.mul_(damage)

    model = ParametricUMAP(patience=3, callback=ruin_after_the_third, random_state=0)
    history = model.fit(rows).loss_history_
    best = history.index(min(history[:3]))
    assert len(history) == (best + 4 if damage == 0 else epochs)
    torch.testing.assert_close(model.encoder_.state_dict(), kept[best], rtol=0, atol=0)


def test_training_that_never_gets_a_loss_raises():
    encoder = nn.Linear(3, 2)
    nn.init.constant_(encoder.bias, torch.nan)
    with pytest.raises(FloatingPointError, match="learning_rate"):
        ParametricUMAP(encoder).fit(torch.randn(30, 3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("encoder", nn.Linear(3, 5)),
        ("encoder", nn.Identity()),
        ("encoder", "mlp"),
        ("batch_size", 0),
        ("patience", -1),
        ("callback", 3),
        ("init", "random"),
        ("metric", "precomputed"),
    ],
)
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=name):
        ParametricUMAP(**{name: value}).fit(torch.randn(30, 3))
