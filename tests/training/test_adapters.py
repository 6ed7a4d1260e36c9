from itertools import count

import pytest
import torch
from torch.testing import assert_close

from itm.match.score.dual import Adapter
from itm.training.adapters import AdapterUpdate, train_updates


def sample_summaries(row_count):
    """Return `row_count` 4-dimensional unit vectors, each followed by 3 features with much larger, unequal scales."""
    torch.manual_seed(0)
    pooled = torch.nn.functional.normalize(torch.randn(row_count, 4) + 2)
    return torch.cat([pooled, torch.randn(row_count, 3) * torch.tensor([300, 100, 50]) + 1000], dim=1)


def test_whitening_equalizes_the_variances():
    z = sample_summaries(2000)
    whitened = (z - z.mean(0)) @ AdapterUpdate(Adapter(4), z).whitener
    variances = torch.linalg.eigvalsh(whitened.T.cov())
    assert variances.max() < 6 * variances.min()
    assert_close(variances.sum(), z[:, :4].var(0).sum(), rtol=0.01, atol=0)


def test_update_in_whitened_space_folds_into_the_adapter():
    z, adapter = sample_summaries(50), Adapter(4)
    for _ in range(2):  # The second iteration simulates --init.
        update = AdapterUpdate(adapter, z)
        with torch.no_grad():
            update.learned.normal_()
            expected = update(update.prepare(z))
        update.apply(update.learned.detach())
        assert_close(adapter(z), expected, atol=1e-4, rtol=0)


def test_adapter_stays_finite_for_constant_features():
    z = sample_summaries(1).expand(5, -1)
    update = AdapterUpdate(Adapter(4), z)
    assert_close(update(update.prepare(z)), z[:, :4], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("gain", "steps"), [(1e-4, 0), (1.0, 50)])
def test_adapter_training_stops_when_the_val_gain_is_below_min_delta(monkeypatch, gain, steps):
    monkeypatch.setattr("itm.training.adapters.MAX_STEPS", 50)
    checks, update = count(), AdapterUpdate(Adapter(4), z := sample_summaries(50))
    assert train_updates([update], lambda: update(update.prepare(z))[0].sum(), lambda: -gain * next(checks)) == steps
    assert update.adapter.is_trained == bool(steps)
