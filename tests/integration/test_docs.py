"""Runs the commands and Python code in the docs, with a temporary directory per page."""

import ast
import functools
import importlib.util
import itertools
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from markdown_it import MarkdownIt

import vidjax
from docs import generate_reference
from tests.helpers.paths import PROJECT_DIRECTORY
from tests.helpers.small_scale import use_small_scale
from vidjax.api import sweep
from vidjax.cli import main
from vidjax.cli.commands import make_parser
from vidjax.cli.parser import parse_arguments

pytestmark = pytest.mark.slow

PAGES = [*sorted(PROJECT_DIRECTORY.glob("*.md")), *sorted(PROJECT_DIRECTORY.glob("docs/**/*.md"))]
GENERATED_PAGES = [
    PROJECT_DIRECTORY / "docs/reference" / name for name in generate_reference.PAGE_RENDERERS
]
SKIPPED_COMMAND_REASONS = {
    r"^(make|pip|python[\d.]* -m venv|source|\.ci/run) ": "installs packages, as CI has just done",
    r"^python -m benchmarks\.": "takes minutes, and needs real data or reference implementations",
    r"^(gcloud|export ZONE|launchers/tpu\.sh|sbatch) ?": "needs a cloud or a cluster",
    r"gs://|/shared/": "names a real bucket or a cluster's disk. tests/integration has a mock",
    r"--coordinator|--distributed": "waits for other hosts. tests/integration starts some",
    r"--head ": "needs the authors' weights. tests/vidjax/visil generates a file in that format",
}
"""Commands that are not run, by regex. They must parse, and their modules and scripts exist."""
NON_CODE_LANGUAGES = ("csv", "json", "text")
OUTPUT_PARAMETERS = {"workdir", "out", "report", "save"}


class SweepValidatedError(Exception):
    """Stops a sweep after validation, since it has dozens of runs. test_studies.py trains some."""


def get_page_id(page):
    return str(page.relative_to(PROJECT_DIRECTORY))


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_code_blocks(page):
    return [(token.info, token.content) for token in parse_markdown(page) if token.type == "fence"]


def split_commands(script):
    """Checks a shell script's syntax, and returns the argv of each command."""
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    lines = script.replace("\\\n", "").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.fixture(scope="module")
def input_factories(cache_directory, tmp_path_factory):
    """Maps each path that the docs assume to exist to a function that creates it on first use."""
    root = tmp_path_factory.mktemp("inputs")

    def get_videos():
        return vidjax.demo_data()

    def make_run_factory(recipe):
        return functools.cache(lambda: vidjax.train(recipe, get_videos(), root / recipe).path)

    def get_clip():
        return get_videos() / "test/snow/snow_00.mp4"

    def write_file(name, text):
        (root / name).write_text(text)
        return root / name

    def write_video_list(split):
        paths = get_videos().glob(f"{split}/snow/*")
        lines = (f"{split}{index}\t{path}\n" for index, path in enumerate(paths))
        return write_file(split, "".join(lines))

    @functools.cache
    def build_index():
        vidjax.index(get_videos(), root / "index")
        return root / "index"

    @functools.cache
    def copy_shards():
        demo_directory = vidjax.demo_data("shards")
        directory = shutil.copytree(demo_directory / "video", root / "yt8m/video")
        shutil.copy(demo_directory / "vocabulary.csv", directory)
        shutil.copy(directory / "validate0000.tfrecord", directory / "test0000.tfrecord")
        return directory.parent

    get_classifier_run = make_run_factory("finetune:small")
    factories = {
        "clips labelled videos new new_camera ucf101 ucf101_10 kinetics kinetics400": get_videos,
        "new.mp4 clip.mp4 match.mp4 more.mp4 a.mp4 b.mp4": get_clip,
        "runs/pre": make_run_factory("transrank:small"),
        "runs/a runs/b runs/labels runs/tanet runs/rgb runs/diff other/runs": get_classifier_run,
        "runs/visil": make_run_factory("visil:small"),
        "library.idx": build_index,
        "yt8m": copy_shards,
        "my/recipe.py": lambda: PROJECT_DIRECTORY / "configs/transrank.py",
        "other": get_videos,
        "minikinetics.txt": lambda: write_file("ids", "snow_00\n"),
        "database.txt": lambda: write_video_list("train"),
        "queries.txt": lambda: write_video_list("test"),
        "annotation.json": lambda: write_file("labels", json.dumps({"test0": {"ND": ["train1"]}})),
    }
    with use_small_scale(root / "cache", write_reports=False):
        yield {path: factory for paths, factory in factories.items() for path in paths.split()}


@pytest.fixture
def block_runner(input_factories, tmp_path, monkeypatch):
    def stop_sweep(*_):
        raise SweepValidatedError

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sweep, "train", stop_sweep)
    return CodeBlockRunner(input_factories)


class CodeBlockRunner:
    """Runs one page's code blocks in the current directory, and creates the inputs they name."""

    completed_commands: ClassVar = []
    """Commands whose outputs no later command reads. Each runs only once across all pages."""

    def __init__(self, input_factories):
        self.input_factories = input_factories
        self.namespace = {"vidjax": vidjax, "frames": np.full((40, 24, 32, 3), 99, np.uint8)}

    def create_inputs(self, arguments):
        for argument in arguments:
            path = re.sub(r"^(~/|\w+=)", "", argument) + "/"
            name = next((key for key in self.input_factories if path.startswith(f"{key}/")), None)
            if name and not Path(name).exists():
                Path(name).parent.mkdir(exist_ok=True)
                source = Path(self.input_factories[name]())
                (shutil.copytree if source.is_dir() else shutil.copy)(source, name)

    def run_python(self, code):
        nodes = list(ast.walk(ast.parse(code)))
        keywords = [node for node in nodes if isinstance(node, ast.keyword)]
        output_nodes = [node.value for node in keywords if node.arg in OUTPUT_PARAMETERS]
        constants = [node for node in nodes if isinstance(node, ast.Constant)]
        self.create_inputs(str(node.value) for node in constants if node not in output_nodes)
        exec(code, self.namespace)

    def run_script(self, script):
        for argv in split_commands(script):
            self.run_command(argv)

    def run_sweep(self, toml_text):
        Path("study.toml").write_text(toml_text)
        self.create_inputs(re.findall(r'"(.*?)"', toml_text))
        self.run_command(["vidjax", "sweep", "study.toml"])

    def run_command(self, argv):
        if any(re.search(pattern, " ".join([*argv, ""])) for pattern in SKIPPED_COMMAND_REASONS):
            check_command_parses(argv)
            return
        assert argv[0] == "vidjax", f"Add the reason to SKIPPED_COMMAND_REASONS: {argv}"
        if argv in self.completed_commands:
            return
        subcommand = argv[1]
        output_names = OUTPUT_PARAMETERS | ({"index"} if subcommand == "index" else set())
        for name, value in vars(parse_arguments(make_parser(), argv[1:])).items():
            if name not in output_names:
                self.create_inputs(map(str, value if type(value) is list else [value]))
        try:
            assert main(argv[1:]) == 0, shlex.join(argv)
        except SweepValidatedError:
            assert subcommand == "sweep"
        if subcommand in ("adapt", "search", "duplicates"):
            self.completed_commands.append(argv)


def check_command_parses(argv):
    if argv[:2] == ["python", "-m"]:
        assert importlib.util.find_spec(argv[2])
    if argv[:2] == ["pip", "install"]:
        installs_by_name = any(re.match(r"vidjax($|\[)", argument) for argument in argv)
        assert not installs_by_name, "vidjax is not on any package index."
    launchers = [argument for argument in argv if argument.startswith("launchers/")]
    assert all((PROJECT_DIRECTORY / launcher).is_file() for launcher in launchers)
    if argv[0] == "vidjax" or launchers:
        parser = make_parser()
        start = next(index for index, argument in enumerate(argv) if argument in parser.subcommands)
        parse_arguments(parser, argv[start:])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in GENERATED_PAGES and list_code_blocks(page)],
    ids=get_page_id,
)
def test_page_code_blocks_run(page, block_runner):
    for language, code in list_code_blocks(page):
        if file_name_match := re.match(r"# (\w+\.py)\n", code):
            Path(file_name_match[1]).write_text(code)
        elif language == "py":  # The block needs another environment, or changes a global registry.
            ast.parse(code)
        elif language == "console":  # The block needs a download, or trains at full size.
            for argv in split_commands(code):
                check_command_parses(argv)
        elif language == "python":
            block_runner.run_python(code)
        elif language == "sh":
            block_runner.run_script(code)
        elif language == "toml":
            block_runner.run_sweep(code)
        else:
            assert language in NON_CODE_LANGUAGES, "Fence it as sh or python, so that it is run."


def list_anchors(page):
    titles = [
        next_token.content
        for token, next_token in itertools.pairwise(parse_markdown(page))
        if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def list_relative_links(page):
    inline_tokens = [child for token in parse_markdown(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens]
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_links_resolve(page):
    for link in list_relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_readme_links_to_every_page_and_notebook():
    linked_paths = {
        PROJECT_DIRECTORY / link.partition("#")[0]
        for link in list_relative_links(PROJECT_DIRECTORY / "README.md")
    }
    assert {
        *PROJECT_DIRECTORY.glob("docs/**/*.md"),
        *PROJECT_DIRECTORY.glob("notebooks/*.ipynb"),
    } <= linked_paths


def test_source_files_cite_only_existing_pages():
    for directory in "vidjax", "data_pipelines", "configs", "benchmarks", "launchers":
        for path in (PROJECT_DIRECTORY / directory).rglob("*"):
            if path.suffix in (".py", ".sh", ".toml", ".html"):
                for page in re.findall(r"docs/[\w/-]+\.md", path.read_text()):
                    assert (PROJECT_DIRECTORY / page).is_file(), f"{path} cites {page}."
