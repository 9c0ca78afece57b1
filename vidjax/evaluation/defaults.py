"""The default evaluators of video classifiers and encoders."""

import dataclasses
import functools

from data_pipelines.datasets.dataset import DataInfo
from vidjax.configuration import Config
from vidjax.evaluation.classification import make_classification_evaluators
from vidjax.evaluation.collapse import make_collapse_evaluator
from vidjax.evaluation.knn_retrieval import make_retrieval_evaluator
from vidjax.evaluation.paper_protocol import make_paper_evaluators
from vidjax.evaluation.temporal_probes import make_temporal_probe_evaluator
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.interfaces.evaluator import Evaluator
from vidjax.models import VideoNetwork


def make_classifier_evaluators(
    network: VideoNetwork, config: Config, include_train_split: bool
) -> list[Evaluator]:
    """Creates the evaluators of a classifier's predictions.

    Args:
        network: A network with a "classes" head.
        config: The run's config, which selects the views.
        include_train_split: Whether to also score a sample of the training videos.
    """

    def make_accuracy_evaluator(protocol: ViewProtocol) -> Evaluator:
        return make_classification_evaluators(network, protocol, include_train_split=False)[0]

    protocol = ViewProtocol.from_config(config.eval)
    return [
        *make_classification_evaluators(network, protocol, include_train_split),
        *make_paper_evaluators(config, make_accuracy_evaluator),
    ]


def make_encoder_evaluators(
    network: VideoNetwork, config: Config, data: DataInfo
) -> list[Evaluator]:
    """Creates the evaluators that apply to any backbone's embeddings.

    Args:
        network: The network to evaluate. A classifier has more informative metrics, so it runs
            these evaluators only in a thorough evaluation.
        config: The run's config.
        data: The dataset's description. Retrieval is included only if it has labels.
    """
    encoder = network.without_heads()
    evaluators = []
    if data.labelled:
        make_evaluator = functools.partial(make_retrieval_evaluator, encoder)
        evaluators.append(make_evaluator(ViewProtocol.from_config(config.eval)))
        if not network.spec.classes:
            evaluators += make_paper_evaluators(config, make_evaluator)
    evaluators.append(make_collapse_evaluator(encoder))
    if network.spec.classes:
        evaluators = [dataclasses.replace(evaluator, when="thorough") for evaluator in evaluators]
    return [*evaluators, make_temporal_probe_evaluator(encoder)]
