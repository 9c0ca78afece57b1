"""One-line descriptions of metrics, evaluation protocol entries and logged values."""

import re

_DESCRIPTIONS_BY_PATTERN = {
    ".*_fold_mean": "The mean over the cross-validation folds",
    ".*_fold_std": "The standard deviation over the cross-validation folds",
    "fold_count": "Number of cross-validation folds",
    "top_1": "Fraction of videos whose top class is correct",
    "top_5": "Fraction of videos with a true class among their top five",
    "top_1_(low|high)": "A bound of the 95% confidence interval of top_1",
    "top_1_still": "top_1 on one repeated frame. If close to top_1, the model ignores motion",
    "top_1_shuffled": "top_1 on shuffled frames. If close to top_1, the model ignores frame order",
    "top_1_unadapted": "top_1 of the model without adaptation",
    "top_1_.*": "top_1 with this adaptation method",
    "train_top_1": "top_1 on a sample of the training videos",
    "generalisation_gap": "The score on training videos minus the score on held-out videos",
    "majority_baseline": "top_1 of always predicting the most frequent held-out class",
    "balanced_accuracy": "Mean per-class accuracy",
    "adapted_share": "Fraction of videos classified by an adapted model",
    "map": "Mean average precision: 1 if all relevant items rank first",
    "map_frames": "map from frame similarities alone, with no learned component",
    "map_mean_vector": "map from one mean vector per video",
    "map_at_20": "map over each video's top 20 classes",
    "map_bucketed": "map with rounded scores, as in the YouTube-8M paper",
    "segment_map": "Mean average precision over rated segments",
    "gap": "Global average precision over the pooled top 20 classes of every video",
    r"hit_at_\d+": "Fraction of videos with a true label among their top k classes",
    "perr": "Precision of a video's top n classes, where n is its number of labels",
    r"recall_at_\d+": "Fraction of videos whose k nearest training videos include their class",
    "ranking_accuracy": "Clip pairs ranked correctly by temporal transform. Chance is 0.5",
    "ranking_accuracy_.*": "ranking_accuracy for this temporal transform",
    "rotation_accuracy": "Accuracy of predicting a clip's rotation. Chance is 0.25",
    "neighbour_accuracy": "Fraction of clips whose nearest neighbor is from the same video",
    "embedding_spread": "Variation between embeddings. Near 0, they have collapsed",
    "speed_score_.*": "The predicted speed of this playback rate, relative to normal playback",
    "speed_order_.*": "Accuracy of ordering these two playback rates. Chance is 0.5",
    "probe_.*": "A linear probe's accuracy on this temporal task",
    "loss": "The training objective",
    "gradient_norm": "The L2 norm of each step's gradient",
    "videos_per_second": "Training throughput, excluding compilation",
    "model_flops_utilization": "The model's FLOP/s as a fraction of the devices' peak",
    "input_wait": "Fraction of the time that the devices waited for data",
    "eval_videos": "Number of held-out videos evaluated",
    "eval_split": "The split that was held out",
    "eval_videos_seen_unlabelled": "Held-out videos that were used in training without labels",
    "eval_videos_sharing_scene": "Held-out videos with the recording or scene of a training video",
    "labelled_videos": "Number of evaluated videos that have a label",
    "(test|retrieval)_clips": "Number of evenly spaced clips averaged per video",
    "test_crops": "Number of crops per clip. If auto, as many as cover the frame",
    "test_views|retrieval_crop": "The part of the frame that the model received",
    "center_crop_.*": "The same metric under the paper's protocol, which crops the frame's center",
    "retrieval_queries": "Number of held-out videos used as queries",
    "retrieval_gallery": "Number of training videos searched",
    "retrieval_snippet": "Maximum duration of a query, in seconds",
    "scored_classes": "Number of classes with a held-out example",
}


def describe_metric(name: str) -> str:
    """Returns a metric's description, or "" for an unknown one, such as a custom method's.

    Args:
        name: A key of results.json or metrics.jsonl.
    """
    for pattern, description in _DESCRIPTIONS_BY_PATTERN.items():
        if re.fullmatch(pattern, name):
            return description
    return ""
