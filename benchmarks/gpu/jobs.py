"""Jobs that each time one implementation in its own process, and import JAX or PyTorch lazily."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.gpu.scheduler import WaitForTurn
from benchmarks.timing import BenchmarkOptions, MeasureFn

TRANSRANK_CORE_COUNT = 4
MOE_CORE_COUNT = 2
CACHE_MODES = "auto", "off"


class Timing(NamedTuple):
    """The result of a job: one rate per round, and the values that its row displays."""

    rates: list[float]
    title: str = ""
    first_loss: float = 0.0
    input_wait: float = 0.0


def time_transrank(options: BenchmarkOptions, wait_for_turn: WaitForTurn) -> list[Timing]:
    """Returns a timing for each of `CACHE_MODES`."""
    overrides = _get_transrank_overrides(options)
    directory = _get_video_directory(options)
    return _time_trainer(
        "transrank", directory, overrides, TRANSRANK_CORE_COUNT, options, wait_for_turn
    )


def time_moe(options: BenchmarkOptions, wait_for_turn: WaitForTurn) -> list[Timing]:
    """Returns a timing of the YouTube-8M mixture of experts for each of `CACHE_MODES`."""
    from benchmarks.shards import write_shards

    directory = options.temporary_directory / "shards"
    write_shards(directory, options.select_size(64, 2**15, 2**15), has_frames=False)
    overrides = {"steps": options.select_size(2, 100, 4000)}
    return _time_trainer("yt8m_moe", directory, overrides, MOE_CORE_COUNT, options, wait_for_turn)


def time_pytorch_transrank(
    is_tuned: bool, options: BenchmarkOptions, wait_for_turn: WaitForTurn
) -> Timing:
    """Times TransRank training from video files in PyTorch."""
    tuning = _prepare_pytorch(is_tuned, options, wait_for_turn)
    from benchmarks.speed.trainer import TrainerBenchmark
    from benchmarks.speed.training import make_peer_measure

    directory = _get_video_directory(options)
    config = TrainerBenchmark(
        "transrank", directory, _get_transrank_overrides(options), options
    ).config
    _limit_cores(TRANSRANK_CORE_COUNT)
    title, measure = make_peer_measure("transrank", config, directory, tuning, options)
    if not is_tuned:
        wait_for_turn()
    return Timing(_measure_rounds(measure, options), title)


def time_step(backbone: str, options: BenchmarkOptions, wait_for_turn: WaitForTurn) -> Timing:
    """Times a training step of `backbone` in vidjax."""
    from benchmarks.speed.steps import make_full_size_case, make_vidjax_measure
    from vidjax.runtime import backend

    backend.enable_compilation_cache()
    case = make_full_size_case(backbone, options)
    measure, first_loss = make_vidjax_measure(case, wait_for_turn)
    return Timing(_measure_rounds(measure, options), case.describe(), first_loss)


def time_pytorch_step(
    backbone: str, options: BenchmarkOptions, wait_for_turn: WaitForTurn
) -> Timing:
    """Times a training step of `backbone` in tuned PyTorch."""
    tuning = _prepare_pytorch(True, options, wait_for_turn)
    from benchmarks.speed.steps import make_full_size_case, make_pytorch_measure

    measure, first_loss = make_pytorch_measure(make_full_size_case(backbone, options), tuning)
    return Timing(_measure_rounds(measure, options), "tuned PyTorch", first_loss)


def _time_trainer(
    recipe: str,
    directory: Path,
    overrides: dict[str, Any],
    core_count: int,
    options: BenchmarkOptions,
    wait_for_turn: WaitForTurn,
) -> list[Timing]:
    from benchmarks.speed.trainer import TrainerBenchmark

    TrainerBenchmark(recipe, directory, overrides, options)()  # Fills the compilation cache.
    wait_for_turn()
    _limit_cores(core_count)
    timings = []
    for mode in CACHE_MODES:
        trainer = TrainerBenchmark(recipe, directory, overrides | {"loader.cache": mode}, options)
        timings.append(Timing([trainer()], input_wait=trainer.input_wait))
    return timings


def _prepare_pytorch(is_tuned: bool, options: BenchmarkOptions, wait_for_turn: WaitForTurn) -> Any:
    """Returns a tuning whose compiler waits for its turn before any kernel runs or is tuned."""
    os.environ.update(JAX_PLATFORMS="cpu", TORCHINDUCTOR_COMPILE_THREADS="4")
    import torch._dynamo
    import torch._functorch.config

    from benchmarks.peers import training as peer

    torch._functorch.config.force_non_lazy_backward_lowering = True
    wait_once = functools.cache(wait_for_turn)

    def compile_and_wait(graph: Any, inputs: Any) -> Any:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        wait_once()
        return compiled

    tuning = peer.make_optimized_tuning(options) if is_tuned else peer.make_default_tuning(options)
    return dataclasses.replace(tuning, compiler=compile_and_wait)


def _get_transrank_overrides(options: BenchmarkOptions) -> dict[str, Any]:
    from benchmarks.speed.training import TINY_OVERRIDES

    return (
        {"steps": 2, "batch_size": 2, **TINY_OVERRIDES} if options.is_smoke_test else {"steps": 80}
    )


def _get_video_directory(options: BenchmarkOptions) -> Path:
    assert options.data_path
    return Path(options.data_path)


def _measure_rounds(measure: MeasureFn, options: BenchmarkOptions) -> list[float]:
    measure()
    return [measure() for _ in range(options.round_count)]


def _limit_cores(core_count: int) -> None:
    """Applies to the threads that exist, and so to every later thread and process."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)
