"""The `predict`, `embed` and `score` subcommands."""

from argparse import BooleanOptionalAction, Namespace

import vidjax
from data_pipelines.common.errors import InputError
from vidjax.cli import output
from vidjax.cli.options import (
    MODEL_HELP,
    VIDEOS_HELP,
    WEIGHTS_HELP,
    add_subcommand,
    get_explicit_options,
)
from vidjax.cli.parser import Parser


def add_subcommands(parser: Parser) -> None:
    """Adds `predict`, `embed` and `score`.

    Args:
        parser: The top-level parser.
    """
    predict = add_subcommand(
        parser,
        "predict",
        _run_predict,
        summary="Predict the classes of videos, or write a YouTube-8M submission.",
        data_options=["fps"],
        print_result=output.print_predictions,
    )
    predict.add_argument(
        "run", metavar="RUN", help=f"{MODEL_HELP} List several to average their probabilities."
    )
    predict.add_argument("videos", metavar="VIDEOS", nargs="+", help=VIDEOS_HELP)
    predict.add_argument(
        "--candidate_labels",
        metavar="A,B,...",
        help="Comma-separated class names for zero-shot prediction. RUN must be an X-CLIP model, "
        "such as microsoft/xclip-base-patch32. Default: the model's own classes.",
    )
    predict.add_argument(
        "--top",
        type=int,
        help="The number of classes to output per video, window or segment. Default: 5, or 20 with "
        "--out.",
    )
    predict.add_argument(
        "--window",
        type=float,
        metavar="SECONDS",
        help="Predict for each sliding window of this length, in seconds. "
        "Default: one prediction per video.",
    )
    predict.add_argument(
        "--stride",
        type=float,
        metavar="SECONDS",
        help="The time between the starts of consecutive windows, in seconds. Requires --window. "
        "Default: the window length.",
    )
    predict.add_argument(
        "--crops",
        type=int,
        help="Average this many center crops per clip. Default: the model's views, which cover "
        "the whole frame.",
    )
    predict.add_argument(
        "--out",
        metavar="FILE",
        help="For a YouTube-8M run, a .csv file to write a Kaggle submission to. "
        "Default: print the predictions.",
    )
    predict.add_argument(
        "--segments",
        action=BooleanOptionalAction,
        help="Whether the submission uses the 2019 segment format. Requires --out. Default: on if "
        "the run trained on segments or --classes is set.",
    )
    predict.add_argument(
        "--classes",
        metavar="FILE",
        help="A file of the class indices to rank segments for. Requires --out. Default: the "
        "classes that had segment ratings in training, or else all classes.",
    )
    predict.add_argument("--weights", metavar="FILE", help=WEIGHTS_HELP)

    embed = add_subcommand(
        parser,
        "embed",
        _run_embed,
        summary="Compute an embedding vector for each video.",
        data_options=["fps"],
        supports_multi_host=True,
    )
    embed.add_argument("run", metavar="RUN", help=MODEL_HELP)
    embed.add_argument("videos", metavar="VIDEOS", nargs="+", help=VIDEOS_HELP)
    embed.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="The .npz file to write, with the arrays `videos` (ids) and `embeddings`.",
    )
    embed.add_argument(
        "--center_crop",
        action="store_true",
        help="Embed each clip's center crop, instead of the model's views, which cover the whole "
        "frame.",
    )
    embed.add_argument("--weights", metavar="FILE", help=WEIGHTS_HELP)

    score = add_subcommand(
        parser,
        "score",
        _run_score,
        summary="Score a YouTube-8M submission, or the results of a retrieval benchmark.",
    )
    score.add_argument(
        "predictions",
        metavar="PREDICTIONS",
        help="A Kaggle submission in the video or segment format, or a JSON file of retrieval "
        "results from `vidjax search --out`.",
    )
    score.add_argument(
        "--labels",
        required=True,
        nargs="+",
        help="The ground truth. For a submission: YouTube-8M shards (files, directories or globs), "
        "or one labels file. For retrieval results: the benchmark's annotation file, and "
        "optionally lists of the videos to include.",
    )
    score.add_argument(
        "--vocabulary",
        metavar="FILE",
        help="YouTube-8M's vocabulary file, for metrics per top-level category. "
        "Default: vocabulary.csv or label_names.csv next to the shards, if --labels names shards.",
    )


def _run_predict(arguments: Namespace) -> object:
    from vidjax.inference.load import is_model_path

    runs = [arguments.run]
    videos = list(arguments.videos)
    while videos and is_model_path(videos[0]):
        runs.append(videos.pop(0))
    if not videos:
        raise InputError("VIDEOS is missing: every path is a model. List videos after the runs.")
    options = get_explicit_options(arguments, "fps", "top", "weights")
    window_options = get_explicit_options(arguments, "window", "stride")
    video_options = get_explicit_options(arguments, "crops", "candidate_labels")
    submission_options = get_explicit_options(arguments, "segments", "classes")
    if arguments.out is None:
        if submission_options:
            raise InputError(
                f"--{min(submission_options)} applies only to a submission. Set its output file "
                "with --out."
            )
        return vidjax.predict(runs, videos, **options, **window_options, **video_options)
    if video_options:
        raise InputError(
            f"--{min(video_options)} does not apply to a YouTube-8M submission. Remove it."
        )
    if window_options:
        raise InputError(
            "--window and --stride do not apply to a submission, whose only windows are those of "
            "--segments. Remove --out."
        )
    arguments.print_result = output.print_fields
    return vidjax.write_submission(runs, videos, arguments.out, **options, **submission_options)


def _run_embed(arguments: Namespace) -> object:
    options = get_explicit_options(arguments, "fps", "weights", "center_crop")
    result = vidjax.embed(arguments.run, arguments.videos, arguments.out, **options)
    video_count, embedding_dim = result.embeddings.shape
    return {"videos": video_count, "dimensions": embedding_dim, "skipped": len(result.skipped)}


def _run_score(arguments: Namespace) -> object:
    return vidjax.score(arguments.predictions, arguments.labels, arguments.vocabulary)
