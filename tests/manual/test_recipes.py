"""Each recipe of the manual learns what it sets out to, run as it is printed."""

import numpy as np
import pytest

from tests.manual.pages import run_examples, sections

PAGE = "recipes.md"


def check_dqn(page):
    cell = np.arange(8)
    leftwards, rightwards = 0.8 * 0.9**cell, 0.9 ** (7 - cell)
    best = np.maximum(leftwards, rightwards)
    optimal = np.stack([[0.8, *0.9 * best[:-1]], [*0.9 * best[1:], 1]], 1)
    assert list(page.policy) == [0, 0, 0, 1, 1, 1, 1, 1]
    np.testing.assert_allclose(page.q(page.cells), optimal, atol=0.02)
    np.testing.assert_allclose(page.target(page.cells), optimal, atol=0.02)


def check_physics(page):
    x, t = np.float32(np.meshgrid(np.linspace(0, np.pi, 20), np.linspace(0, 1, 20))).reshape(2, -1)
    np.testing.assert_allclose(page.u(x, t), np.exp(-t) * np.sin(x), atol=0.01)


def check_vae(page):
    real = page.held_out_digits.reshape(-1, 64)
    mean, log_variance = np.split(page.encoder(real), 2, axis=1)
    assert ((page.decoder(mean) - real) ** 2).mean() < 0.35 * real.var(0).mean()
    # Only noise in the code makes it pay to narrow the posterior, and only the KL term keeps the code near the prior.
    assert np.exp(log_variance).mean() < 0.5
    assert (mean**2 + np.exp(log_variance)).mean() == pytest.approx(1, abs=0.25)
    np.testing.assert_allclose(page.new_digits.mean(0), real.mean(0), atol=0.15)
    assert np.linalg.norm(np.cov(page.new_digits.T) - np.cov(real.T)) < 0.6 * np.linalg.norm(np.cov(real.T))
    assert page.vae_history["loss"][-1] < page.vae_history["loss"][0] / 2


def check_gan(page):
    np.testing.assert_allclose(page.new_points.mean(0), [2, -1], atol=0.25)
    np.testing.assert_allclose(np.cov(page.new_points.T), [[1, 0.6], [0.6, 0.5]], atol=0.15)
    slope, _ = page.critic.backward(page.points, np.ones((len(page.points), 1)))
    assert (slope**2).sum(1).mean() < 0.03  # about 0.3 without the penalty


def check_average(page):
    error = ((page.average(page.x) - np.sin(page.x)) ** 2).mean()
    assert error == pytest.approx(page.ema_history["val_average_loss"][-1], rel=1e-3)
    assert error < min(0.003, np.mean(page.ema_history["val_live_loss"][-5:]) / 2)


def check_contrastive(page):
    a, b = page.two_views(200)
    similarities = page.unit(page.left(a)) @ page.unit(page.right(b)).T
    assert (similarities.argmax(1) == np.arange(200)).mean() > 0.9
    assert page.temperature < 0.1


CHECKS = {
    "DQN with a target net": check_dqn,
    "A physics-informed net": check_physics,
    "A variational autoencoder": check_vae,
    "A GAN with a gradient penalty": check_gan,
    "A moving average of the weights": check_average,
    "A contrastive loss with a learnt temperature": check_contrastive,
}


@pytest.mark.parametrize("heading", list(sections(PAGE))[1:])
def test_the_recipe_learns(heading, tmp_path, monkeypatch):
    """Each needs only the page's opening."""
    CHECKS[heading](run_examples(PAGE, tmp_path, monkeypatch, headings=("Recipes", heading)))
