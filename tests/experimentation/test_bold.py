import numpy as np
from scipy.stats import norm

from keras_revopt.acquisition.bold import BoldImprovement
from tests.acquisition.test_pipeline import MANY, POINTS, promising, scorer
from tests.surrogates.data import fit, wave


def test_a_power_of_the_gain_past_a_margin_equals_its_integral():
    model = fit(POINTS, errors=np.zeros(10))
    points = promising(model, 3)
    mean, variance = model.marginals(points)
    gains = np.linspace(0, 12, 6001)[:, None]
    density = norm.pdf(model.to_warped(wave(POINTS).min()) - 0.2 - gains, mean, np.sqrt(variance))
    found = scorer(BoldImprovement(MANY, power=4.0, margin=0.2), model)(points[:, None])
    np.testing.assert_allclose(np.exp(found), (gains**4 * density).sum(0) * 0.002, rtol=0.05)
