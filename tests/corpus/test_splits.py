from collections import Counter

from phmr.corpus.splits import hash_to_split

GROUPS = [f"episode {number}" for number in range(2000)]


def test_groups_are_split_three_to_one_to_one():
    group_counts = Counter(map(hash_to_split, GROUPS))
    assert [round(group_counts[split] / 400) for split in ("train", "dev", "test")] == [3, 1, 1]


def test_each_group_is_in_the_test_split_of_exactly_one_fold():
    for group in GROUPS:
        splits = [hash_to_split(group, 5, fold) for fold in range(5)]
        assert splits.count("test") == 1


def test_default_splits_are_stable():
    assert [hash_to_split(f"s01e0{number}") for number in range(1, 6)] == ["train", "train", "train", "test", "dev"]
