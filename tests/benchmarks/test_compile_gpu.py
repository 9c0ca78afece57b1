"""Tests the HLO summary of `benchmarks.compile_gpu`, and its result for TransRank."""

import importlib.util
import json
import subprocess
import sys

import pytest

from benchmarks.compile_gpu import summarize_kernels

PROGRAM = """
%slice_row (buffer: f32[10,100], row: s32[]) -> f32[1,100] {
  %buffer = f32[10,100]{1,0} parameter(0)
  %row = s32[] parameter(1)
  ROOT %slice = f32[1,100]{1,0} dynamic-slice(%buffer, %row, %row), dynamic_slice_sizes={1,100}
}

%fused_convolution (a: bf16[2,4,3,3,3], b: bf16[4,4,1,1,1]) -> bf16[2,4,3,3,3] {
  %a = bf16[2,4,3,3,3]{4,3,2,1,0} parameter(0)
  %b = bf16[4,4,1,1,1]{4,3,2,1,0} parameter(1)
  ROOT %y = bf16[2,4,3,3,3]{4,3,2,1,0} convolution(%a, %b), dim_labels=bf012_oi012->bf012
}

%body (carry: (f32[10,100], s32[])) -> (f32[10,100], s32[]) {
  %carry = (f32[10,100]{1,0}, s32[]) parameter(0)
  %one_row = f32[1,100]{1,0} fusion(%carry#0, %carry#1), kind=kLoop, calls=%slice_row
  ROOT %next = (f32[10,100]{1,0}, s32[]) tuple(%carry#0, %carry#1)
}

ENTRY %main (x: bf16[2,4,3,3,3], k: bf16[4,4,1,1,1], c: (f32[10,100], s32[])) -> f32[8] {
  %x = bf16[2,4,3,3,3]{4,3,2,1,0} parameter(0)
  %k = bf16[4,4,1,1,1]{4,3,2,1,0} parameter(1)
  %c = (f32[10,100]{1,0}, s32[]) parameter(2)
  %v = f32[8]{0} parameter(3)
  %first = bf16[2,4,3,3,3]{4,3,2,1,0} fusion(%x, %k), kind=kCustom, calls=%fused_convolution
  %last = (bf16[2,4,3,3,3]{1,4,3,2,0}, u8[0]{0}) custom-call(%x, %k), dim_labels=bf012_oi012->bf012
  %loop = (f32[10,100]{1,0}, s32[]) while(%c), body=%body, config={"known_trip_count":{"n":"10"}}
  %sum-start = ((f32[8]{0}), f32[8]{0}) all-reduce-start(%v), channel_id=1
  ROOT %sum-done = f32[8]{0} all-reduce-done(%sum-start)
}
"""


def test_summarize_kernels_matches_hand_computed_counts():
    summary = summarize_kernels(PROGRAM)
    assert (summary.convolution_count, summary.channels_first_convolution_count) == (2, 1)
    assert summary.launch_count == 2 + 10 + 1
    assert summary.convolution_bytes == 2 * (432 + 32 + 432)
    assert summary.non_convolution_bytes == 10 * (400 + 4 + 400) + (32 + 32)
    assert summary.collective_bytes == {"all-reduce": 32}


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the cuda extra")
@pytest.mark.usefixtures("optimized_compilation")
def test_transrank_is_channels_last_and_moves_at_most_80_gb_outside_convolutions():
    command = [sys.executable, "-m", "benchmarks.compile_gpu", "transrank", "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert (report["convolution_count"], report["channels_first_convolution_count"]) == (59, 0)
    assert report["non_convolution_bytes"] <= 80e9
