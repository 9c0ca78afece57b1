# The public API. lazy-loader reads this file at run time, and accepts only relative imports.
from . import (
    augment as augment,
    losses as losses,
    methods as methods,
    models as models,
    sampling as sampling,
)
from .adaptation.adapter import Adapter as Adapter
from .api.adapt import adapt as adapt
from .api.compare import compare as compare
from .api.demo import demo_data as demo_data
from .api.embed import embed as embed
from .api.evaluate import evaluate as evaluate
from .api.export import export as export
from .api.extract import extract as extract
from .api.predict import predict as predict, write_submission as write_submission
from .api.prepare import prepare as prepare
from .api.pretrained_models import list_pretrained_models as list_pretrained_models
from .api.recipes import config as config, recipes as recipes
from .api.reexports import (
    DataInfo as DataInfo,
    Dataset as Dataset,
    InputError as InputError,
    evaluation_batches as evaluation_batches,
    open_dataset as open_dataset,
    show_progress as show_progress,
    training_batches as training_batches,
)
from .api.report import write_report as write_report
from .api.score import score as score
from .api.search import (
    duplicates as duplicates,
    index as index,
    search as search,
    write_results as write_results,
)
from .api.sweep import sweep as sweep
from .api.train import Run as Run, train as train
from .configuration import (
    Config as Config,
    apply_variants as apply_variants,
    base_config as base_config,
    demo_size as demo_size,
    load_config as load_config,
    small_size as small_size,
)
from .evaluation import (
    Evaluator as Evaluator,
    HostEvaluator as HostEvaluator,
    MeanReducer as MeanReducer,
    Reducer as Reducer,
    Table as Table,
)
from .exporters.functions import standalone_functions as standalone_functions
from .distributed.initialize import connect as connect
from .inference import (
    Model as Model,
    load as load,
)
from .youtube8m.model import FeatureModel as FeatureModel
from .visil.official_weights import import_visil as import_visil
from .inference.registry import register_family as register_family
from .visil.model import SimilarityModel as SimilarityModel
from .interfaces.model_family import ModelFamily as ModelFamily
from .methods import Aux as Aux, Method as Method
from .models import HeadSpec as HeadSpec, ModelSpec as ModelSpec
from .reporting.html import Report as Report
from .visil.index.index import Index as Index

__version__: str
