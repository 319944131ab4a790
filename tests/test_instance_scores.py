"""Each of ScanNet's rules, on a scene small enough to score with a pencil.

A scene is a line of 2,000 points. An object is (first point, end, class), and may have a score.
"""

import numpy as np
import pytest

from vibus.scenes.objects import Objects
from vibus.training.instance_scores import InstanceScorer, instance_scores

CHAIR, TABLE = 0, 1


def objects(spans):
    of_point = np.full(2000, -1)
    for number, (first, end, *_) in enumerate(spans):
        of_point[first:end] = number
    classes, scores = [span[2] for span in spans], [(*span, 1)[3] for span in spans]
    return Objects(of_point, np.array(classes, int), np.array(scores, float))


def scores(*scenes):
    """Each scene goes to a scorer of its own, as it might to a worker."""
    scorers = [InstanceScorer(["chair", "table"]) for _ in scenes]
    for scorer, (true, predicted) in zip(scorers, scenes):
        scorer.add(objects(true), objects(predicted))
    return instance_scores(scorers)


ONE_CHAIR = [(0, 400, CHAIR)]
CHAIR_AND_TABLE = [(0, 400, CHAIR), (400, 1000, TABLE)]
FOUND_BOTH = [(0, 400, CHAIR, 0.5), (600, 1000, TABLE, 0.5)]
# With a wrong chair ranked above the right one, precision goes from 0 to ½ as recall goes to 1.
# So chairs score 25, tables 100, and the mean is 62.5.
RULES = {
    "a perfect match": (ONE_CHAIR, [(0, 400, CHAIR)], "ap", 100),
    "an IoU of exactly a half is no match": (ONE_CHAIR, [(0, 200, CHAIR)], "ap50", 0),
    "one point more is": (ONE_CHAIR, [(0, 201, CHAIR)], "ap50", 100),
    "AP25 stands apart": (ONE_CHAIR, [(0, 150, CHAIR)], "ap25", 100),
    "and is not in AP": (ONE_CHAIR, [(0, 150, CHAIR)], "ap", 0),
    "AP has nine thresholds": (ONE_CHAIR, [(0, 240, CHAIR)], "ap", 100 * 2 / 9),
    "the last is 0.9": (ONE_CHAIR, [(0, 364, CHAIR)], "ap", 100),
    "the class must be right": (ONE_CHAIR, [(0, 400, TABLE)], "ap50", 0),
    "truth of 99 points is left out": ([*ONE_CHAIR, (500, 599, CHAIR)], ONE_CHAIR, "ap50", 100),
    "truth of 100 is not": ([*ONE_CHAIR, (500, 600, CHAIR)], ONE_CHAIR, "ap50", 50),
    "a prediction of 99 is left out": (
        CHAIR_AND_TABLE,
        [*FOUND_BOTH, (400, 499, CHAIR, 1)],
        "ap50",
        100,
    ),
    "one of 100 is false": (CHAIR_AND_TABLE, [*FOUND_BOTH, (400, 500, CHAIR, 1)], "ap50", 62.5),
    "on void it is excused": (ONE_CHAIR, [(0, 400, CHAIR, 0.5), (500, 900, CHAIR, 1)], "ap50", 100),
    "but not with exactly half on void": (
        [*ONE_CHAIR, (400, 1000, TABLE)],
        [(0, 400, CHAIR, 0.5), (400, 900, TABLE, 0.5), (900, 1100, CHAIR, 1)],
        "ap50",
        62.5,
    ),
    "on undersized truth it is excused": (
        [*ONE_CHAIR, (400, 490, CHAIR), (490, 580, CHAIR), (580, 670, CHAIR)],
        [(0, 400, CHAIR, 0.5), (400, 670, CHAIR, 1)],
        "ap50",
        100,
    ),
    "a class without truth is left out": (
        ONE_CHAIR,
        [(0, 300, CHAIR), (300, 400, TABLE)],
        "ap50",
        100,
    ),
    "a class without predictions scores 0": (CHAIR_AND_TABLE, ONE_CHAIR, "ap50", 50),
    # Right, false, right: ½ × 1, and ½ × (½ + ⅔) / 2. An envelope would give 83.3.
    "of two matches the lower-scored is false, and there is no envelope": (
        [*ONE_CHAIR, (400, 800, CHAIR)],
        [(0, 200, CHAIR, 0.8), (200, 400, CHAIR, 0.9), (400, 800, CHAIR, 0.1)],
        "ap25",
        100 * (1 / 2 + 7 / 24),
    ),
    "one prediction finds only one object": (
        [*ONE_CHAIR, (400, 800, CHAIR)],
        [(0, 800, CHAIR)],
        "ap25",
        50,
    ),
    # Both come in at once, at precision ½ and recall 1: one trapezoid from (0, 1).
    "the curve starts at precision 1": (
        ONE_CHAIR,
        [(0, 300, CHAIR), (300, 400, CHAIR)],
        "ap50",
        75,
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_rule(rule):
    true, predicted, name, expected = RULES[rule]
    assert scores((true, predicted))[name] == pytest.approx(expected)


def test_scenes_are_pooled_and_not_averaged():
    """One scene's false chair outranks the other's true one: 25 × ½. The mean would be 50."""
    right, wrong = (ONE_CHAIR, [(0, 400, CHAIR, 0.5)]), (ONE_CHAIR, [(0, 150, CHAIR, 0.9)])
    assert scores(right, wrong)["ap50"] == pytest.approx(12.5)


def test_no_truth_gives_no_score():
    assert scores(([], ONE_CHAIR))["ap50"] is None
