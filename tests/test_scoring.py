"""Every figure against pycocotools' own, and the interval against what it claims."""

import numpy as np
import pytest
from parity_cases import as_results, coco_evaluation

from hcompile.data.dataset import Box, Sample
from hcompile.verify import scoring
from hcompile.verify.matching import match

IDS = [1, 4, 7]


def random_case(seed, images=12, most=14, string_ids=False):
    """Whole pixels and few scores, so that overlaps, areas and scores tie, and meet their thresholds exactly."""
    random, samples, detections = np.random.default_rng(seed), [], []

    def boxes(count):
        return np.hstack([random.integers(0, 8, (count, 2)) * 8, random.choice([8, 16, 32, 48, 96, 128], (count, 2))])

    for id_ in random.permutation(3 * images)[:images].tolist():
        places = boxes(random.integers(0, most)).astype(float)
        kinds = random.integers(0, len(IDS) - (seed % 4 == 0), len(places))
        labels = [
            Box(IDS[kind], *place, place[2] * place[3] * random.choice([1, 0.4]), bool(random.random() < 0.15))
            for kind, place in zip(kinds, places.tolist(), strict=True)
        ]
        samples.append(Sample(f"n{id_}" if string_ids else id_, str(id_), (200, 200), labels))
        copied, strays = np.repeat(np.arange(len(places)), random.integers(0, 4, len(places))), random.integers(0, most)
        found = np.vstack([places[copied] + random.choice([0, 0, 0, 4, -4, -8], (len(copied), 4)), boxes(strays)])
        found[:, 2:] += found[:, :2]
        scores = random.integers(1, 10, len(found)) / 10 if seed % 2 else random.random(len(found))
        classes = np.concatenate([kinds[copied], random.integers(0, len(IDS), strays)])
        detections.append(np.column_stack([found, scores, classes]).astype(np.float32))
    return samples, detections


def oracle(samples, detections):
    boxes = [(sample.id, box) for sample in samples for box in sample.boxes]
    truth = {
        "images": [{"id": sample.id} for sample in samples],
        "categories": [{"id": each} for each in IDS],
        "annotations": [
            {
                "id": k,
                "image_id": id_,
                "category_id": box[0],
                "bbox": [*box[1:5]],
                "area": box[5],
                "iscrowd": int(box[6]),
            }
            for k, (id_, box) in enumerate(boxes, start=1)
        ],
    }
    return coco_evaluation(truth, as_results(truth, detections))


def assert_equals_pycocotools(samples, detections):
    matches, wanted = match(samples, IDS, detections), oracle(samples, detections)
    np.testing.assert_allclose([*scoring.coco_figures(matches).values()], wanted.stats, rtol=0, atol=1e-9)
    by_class = np.nan_to_num(scoring.class_precisions(matches), nan=-1)
    np.testing.assert_allclose(by_class, wanted.eval["precision"][..., 0, -1].mean(axis=1).T, rtol=0, atol=1e-9)
    hits = counted = labels = 0
    for each in (each for each in wanted.evalImgs if each and each["aRng"] == wanted.params.areaRng[0]):
        kept = (np.array(each["dtScores"]) >= 0.3) & ~each["dtIgnore"][0].astype(bool)
        hits += int((each["dtMatches"][0][kept] > 0).sum())
        counted += int(kept.sum())
        labels += int((each["gtIgnore"] == 0).sum())
    point = scoring.operating_point(matches)
    assert (point.true_positives, point.precision, point.recall) == (
        hits,
        hits / max(counted, 1),
        hits / max(labels, 1),
    )
    return wanted.stats


@pytest.mark.parametrize("seed", range(24))
def test_figures_with_crowds_ties_and_string_ids(seed):
    assert assert_equals_pycocotools(*random_case(seed, string_ids=seed % 3 == 0))[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_more_boxes_of_a_class_than_the_protocol_counts(seed):
    samples, detections = random_case(seed, images=3, most=300)
    assert max(len(sample.boxes) for sample in samples) >= 150
    assert max(np.count_nonzero(rows[:, 5] == 0) for rows in detections) > 100
    assert_equals_pycocotools(samples, detections)


def test_no_detections_no_labels_and_only_crowds():
    samples, detections = random_case(5)
    bare = [Sample(each.id, each.name, each.size, []) for each in samples]
    crowds = [Sample(s.id, s.name, s.size, [box._replace(crowd=True) for box in s.boxes]) for s in samples]
    nothing = [rows[:0] for rows in detections]
    assert assert_equals_pycocotools(samples, nothing)[0] == 0
    for case in ((bare, detections), (bare, nothing), (crowds, detections)):
        assert assert_equals_pycocotools(*case)[0] == -1
        matches = match(case[0], IDS, case[1])
        assert scoring.paired_interval(*[scoring.resampled_maps(matches)] * 2, matches) is None


def test_labels_score_one_against_themselves():
    samples, _ = random_case(6)
    own = [
        np.array([(b.x, b.y, b.x + b.width, b.y + b.height, 1, IDS.index(b.category)) for b in s.boxes]).reshape(-1, 6)
        for s in samples
    ]
    assert assert_equals_pycocotools(samples, own)[0] == pytest.approx(1)


@pytest.mark.parametrize("seed", [2, 4, 6])
def test_a_resampling_equals_scoring_the_repeated_images(seed):
    samples, detections = random_case(seed)
    draw = np.random.default_rng(seed).integers(0, len(samples), len(samples))
    copies = [Sample(k, "", samples[at].size, samples[at].boxes) for k, at in enumerate(draw)]
    weights = np.bincount(draw, minlength=len(samples))[None].astype(np.int8)
    found = np.nanmean(scoring.average_precisions(match(samples, IDS, detections), weights))
    assert found == pytest.approx(oracle(copies, [detections[at] for at in draw]).stats[0], abs=1e-9)


@pytest.mark.slow
def test_the_interval_covers_the_change_on_all_images_and_narrows():
    samples, before = random_case(2, images=500, most=6)
    random = np.random.default_rng(0)
    after = [rows[random.random(len(rows)) > 0.15] for rows in before]
    after = [rows + random.normal(0, 0.02, rows.shape) * [0, 0, 0, 0, 1, 0] for rows in after]

    def interval(draw):
        pair = [match([samples[k] for k in draw], IDS, [own[k] for k in draw]) for own in (before, after)]
        return scoring.paired_interval(*map(scoring.resampled_maps, pair), pair[0])

    whole, parts = interval(range(500)), [interval(random.permutation(500)[:50]) for _ in range(30)]
    assert whole.high < 0
    assert sum(part.low <= whole.change <= part.high for part in parts) >= 29
    assert 2 < np.median([part.high - part.low for part in parts]) / (whole.high - whole.low) < 5


def test_equal_heads_on_few_images_leave_room_for_an_unseen_loss():
    samples, detections = random_case(2, images=5)
    matches = match(samples, IDS, detections)
    found = scoring.paired_interval(*[scoring.resampled_maps(matches)] * 2, matches)
    assert found.change == 0 and found.low <= -1 / 5
