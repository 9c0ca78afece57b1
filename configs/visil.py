"""ViSiL: learns a fine-grained similarity between videos. It needs no labels.

    vidjax train --config visil                       a demo on generated videos
    vidjax train --config visil:small --data clips/   a size that a CPU can train
    vidjax train --config visil --data vcdb.csv       the paper's schedule
    vidjax index videos/ library.idx --run runs/visil-small

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.methods import visil


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, paper, sym.
    """
    config = vidjax.base_config()
    config.method = visil.make_method
    config.demo = demo
    config.steps = 12_500  # The paper's 200,000 triplets.
    config.batch_size = 16
    config.model.backbone = "resnet_50"
    config.input.update(frames=64, interval=1.0, size=224, short_side=256)
    config.optimizer.update(name="adamw", learning_rate=1e-4, reference_batch=16, weight_decay=0.0)
    config.visil = {
        "weights": "timm/resnet50.tv_in1k",
        "extractor": "",
        "grid": 3,
        "dimensions": 512,
        "by_library": True,
        "attention": True,
        "comparator": True,
        "symmetric": False,
        "margin": 0.5,
        "regulariser": 0.1,
        "copies": 2,
        "videos": 5000,
        "negatives": 16,
        "annotated": 0.5,
        "hidden": 0.5,
    }
    return vidjax.apply_variants(config, variants, small=small, paper=paper, sym=sym)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    config.steps = 1500
    config.input.frames = 16
    config.optimizer.learning_rate = 1e-3
    config.visil.videos = 600
    config.eval.every = 0


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo on generated videos.

    Args:
        config: The config to modify in place.
    """
    small(config)
    config.steps = 200
    config.input.update(frames=8, size=112, short_side=128)
    config.visil.update(videos=90, dimensions=128)


def paper(config: vidjax.Config) -> None:
    """Applies the paper's known settings: no dimensionality reduction, and one triplet per step.

    An index then needs 36 KB per frame.

    Args:
        config: The config to modify in place.
    """
    config.steps = 200_000
    config.batch_size = 1
    config.optimizer.update(learning_rate=1e-5, reference_batch=1, schedule="constant", warmup=0.0)
    config.visil.update(dimensions=3840, by_library=False, hidden=0.0)


def sym(config: vidjax.Config) -> None:
    """Selects the symmetric Chamfer similarity.

    Args:
        config: The config to modify in place.
    """
    config.visil.symmetric = True
