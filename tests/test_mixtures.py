import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import optimize, special, stats

from vibus.method.families import FAMILIES
from vibus.method.harvesting import fit_mixtures, harvest
from vibus.method.mixtures import Mixture, e_step, first_guess, m_step

MODELS = [("gamma",), ("beta",), ("gamma", "beta")]
KNOWN = {"gamma": [(2.0, 400.0), (7.0, 70.0)], "beta": [(2.0, 14.0), (9.0, 4.0)]}
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def draw(rng, family, theta, count):
    a, b = theta
    return (
        rng.gamma(a, 1 / b, count)
        if family == "gamma"
        else rng.beta(a, b, count).clip(1e-9, 1 - 1e-9)
    )


def draw_mixture(rng, families, thetas, share, count):
    first = rng.random(count) < share
    columns = [
        np.where(first, *(draw(rng, f, theta, count) for theta in thetas[f])) for f in families
    ]
    return np.column_stack(columns)


def random_sample(rng, families, count=600):
    thetas = {family: np.exp(rng.uniform(-1, 4, (2, 2))) for family in families}
    return draw_mixture(rng, families, thetas, rng.uniform(0.1, 0.9), count)


@pytest.mark.parametrize("families", MODELS)
@pytest.mark.parametrize("share", [0.25, 0.8])
def test_known_parameters_are_recovered(families, share):
    x = draw_mixture(np.random.default_rng(0), families, KNOWN, share, 50_000)
    fit = Mixture(*families).fit(x)
    assert fit.status_ == "mixture" and np.allclose(fit.weights_, [share, 1 - share], atol=0.01)
    assert np.allclose(
        fit.thetas_.swapaxes(0, 1), [KNOWN[family] for family in families], rtol=0.06
    )


@given(generators, st.sampled_from(MODELS))
def test_the_likelihood_never_falls(rng, names):
    """The steps are taken here, because `fit` would stop at a fall and so hide it."""
    x, families = random_sample(rng, names), [FAMILIES[name] for name in names]
    T = np.concatenate([family.statistics(column) for family, column in zip(families, x.T)])
    r, likelihoods = first_guess(x), []
    for _ in range(30):
        weights, thetas = m_step(families, r, T)
        r, _ = e_step(families, weights, thetas, T)
        logs = [
            sum(f.distribution(t).logpdf(c) for f, t, c in zip(families, theta, x.T))
            for theta in thetas
        ]
        likelihoods.append(special.logsumexp(logs, b=weights[:, None], axis=0).mean())
    assert np.diff(likelihoods).min() > -1e-9


def test_em_finds_what_a_general_optimiser_finds():
    x = draw_mixture(np.random.default_rng(1), ["gamma"], KNOWN, 0.6, 3000)[:, 0]

    def loss(logs):
        a, b, c, d, odds = np.exp(logs)
        both = odds * stats.gamma.pdf(x, a, scale=1 / b) + stats.gamma.pdf(x, c, scale=1 / d)
        return -np.log(both / (1 + odds)).mean()

    best = optimize.minimize(loss, np.log([2, 400, 7, 70, 1.5]))
    assert Mixture("gamma").fit(x).score_samples(x).mean() == pytest.approx(-best.fun, abs=1e-6)


@given(generators, st.sampled_from(MODELS))
def test_a_point_is_never_kept_while_a_better_one_is_dropped(rng, families):
    x = random_sample(rng, families)
    fit = Mixture(*families).fit(x)
    kept, better = fit.keeps(x), x * rng.random(x.shape) ** 3
    assert fit.keeps(better)[kept].all() and 0 < kept.mean() < 1


def test_the_worst_points_are_dropped_where_the_tails_cross():
    x = draw_mixture(
        np.random.default_rng(0), ["gamma"], {"gamma": [(1, 1), (40, 15)]}, 0.6, 20_000
    )
    fit = Mixture("gamma").fit(x)
    assert fit.predict_proba([9.0])[0, 0] > 0.99
    assert fit.keeps([0.5, 2.7, 9.0]).tolist() == [True, False, False]


@pytest.mark.parametrize("families", MODELS)
def test_samples_without_two_components_keep_their_better_half(families):
    one_hump = draw_mixture(np.random.default_rng(0), families, KNOWN, 1, 4000)
    cases = [
        ("one hump", one_hump),
        ("constant", one_hump * 0 + 0.3),
        ("too few values", one_hump[:1]),
        ("too few values", one_hump[:49]),
    ]
    for status, x in cases:
        fit = Mixture(*families).fit(x)
        assert fit.status_ == status
        assert (fit.keeps(x) == (x <= np.median(x, axis=0)).all(1)).all()


@pytest.mark.filterwarnings("error")
@given(
    arrays(
        np.float32, st.tuples(st.integers(1, 200), st.just(2)), elements=st.floats(0, 1, width=32)
    ),
    st.sampled_from(MODELS),
)
def test_any_values_give_a_finite_fit_that_keeps_something(x, families):
    x = (x * [0.25, 0.98] + [0, 0.01])[:, [int(family == "beta") for family in families]]
    fit = Mixture(*families).fit(x)
    assert np.isfinite(fit.thetas_).all() and fit.keeps(x).any()


def test_a_sample_decides_as_all_the_values_do():
    rng, scenes = np.random.default_rng(1), []
    for share in (0.1, 0.5, 0.9, 0.9):  # scenes differ, so the sample must come from all
        u, d = draw_mixture(rng, ["gamma", "beta"], KNOWN, share, 20_000).T
        scenes.append(
            {
                "predicted": (rng.random(20_000) < 0.01).astype(np.int16) * 3,
                "uncertainty": u,
                "spectrum": d,
            }
        )
    sampled, exact = (
        fit_mixtures(lambda: scenes, "joint", sample_size=size) for size in (5000, 10**9)
    )
    assert set(sampled) == {0, 3} and np.allclose(sampled[0].weights_, [0.6, 0.4], atol=0.03)
    assert (
        harvest(scenes[1], "joint", sampled) == harvest(scenes[1], "joint", exact)
    ).mean() > 0.995
