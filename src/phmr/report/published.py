"""The results published in the paper (arXiv 2304.02313, v1), in percent. They were measured on its dataset."""

# The keys are also the row labels of table 1.
STATISTICS = {
    "Questions": 4409,
    "Video windows a question": 46.72,
    "Behaviors a question": 3.15,
    "Utterances a question": 10.74,
    "Characters with types a question": 3.45,
    "Words an option": 10.05,
    "Words a behavior": 13.83,
    "Words an utterance": 11.93,
}
# The percentage of the first letter of each MBTI dimension.
FIRST_LETTER_PERCENTAGES = {"EI": 37.7, "SN": 58.3, "TF": 51.2, "JP": 48.8}
RULE_ACCURACY = {"random": 25.05, "longest": 41.83, "shortest": 16.66}
_ALL_MODALITY_SETS = ("D", "V", "B", "D+V", "V+B", "D+B", "D+V+B")
_ABLATION_MODALITY_SETS = ("D", "V", "B", "D+V+B")
# Keyed by (reasoner, personality source), then by modalities.
ACCURACY = {
    ("fvta", "given"): dict(zip(_ALL_MODALITY_SETS, (36.35, 35.23, 36.35, 36.42, 36.09, 34.52, 35.27))),
    ("tvqa", "given"): dict(zip(_ALL_MODALITY_SETS, (52.60, 52.58, 53.57, 53.15, 51.61, 52.77, 53.34))),
    ("prm", "given"): dict(zip(_ALL_MODALITY_SETS, (52.49, 53.40, 53.40, 53.97, 52.32, 54.37, 55.39))),
    ("prm", "none"): dict(zip(_ABLATION_MODALITY_SETS, (50.62, 51.87, 52.38, 53.51))),
    ("prm", "predicted"): dict(zip(_ABLATION_MODALITY_SETS, (52.34, 51.79, 52.70, 55.07))),
}
# Hamming loss, ranking loss and average precision, keyed by modalities.
PERSONALITY_METRICS = {"D": (27.41, 27.92, 76.56), "V": (31.31, 31.43, 74.06), "D+V": (25.52, 25.71, 77.68)}
