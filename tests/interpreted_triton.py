"""Tests that need TRITON_INTERPRET=1. test_triton.py runs them in a process of their own."""

import pytest
import torch
from engine_checks import assert_same, check_batch_norm, check_large_indices, check_layers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vibus.sparse.engines import Backend
from vibus.sparse.triton_engine import TritonLinks
from vibus.sparse.triton_norm import fused_normalise

CPU = torch.device("cpu")


def test_layers_match_dense_convolutions():
    check_layers(Backend("triton"), CPU, widths=(5, 16, 96, 136, 7), points=60)


def test_the_unsorted_kernels_match_dense_convolutions():
    check_layers(Backend("triton-unsorted"), CPU, widths=(5, 16, 16, 20, 7), points=40)


def test_batch_norm_matches_float64():
    check_batch_norm(Backend("triton"), CPU, row_count=300, width=40)


def test_indices_past_two_to_the_31_do_not_overflow():
    check_large_indices(CPU, torch.float32)


@settings(max_examples=12)
@given(
    st.sampled_from([1, 3, 8]),
    st.integers(1, 300),
    st.tuples(st.integers(1, 140), st.integers(1, 140)),
    st.sampled_from([0.02, 0.5, 1]),
)
@example(2, 4500, (20, 20), 0.3)  # several chunks of pairs
@example(33, 70, (3, 3), 0.1)  # too many offsets to sort by
def test_any_table_gives_the_sums_written_out(offset_count, row_count, widths, density):
    torch.manual_seed(0)
    sources = torch.randint(50, (offset_count, row_count), dtype=torch.int32)
    table = sources.masked_fill(torch.rand(sources.shape) > density, -1)
    table[0, 0] = 0
    x, dy = torch.randn(50, widths[0]), torch.randn(row_count, widths[1])
    kernel, links = torch.randn(offset_count, *widths), TritonLinks(table)
    gathered = x[table] * (table >= 0)[..., None]
    transposed_in_memory = kernel.mT.contiguous().mT
    actual = [
        links.product(x, kernel),
        links.mirrored().product(x, transposed_in_memory),
        links.kernel_gradient(x, dy),
    ]
    expected = (gathered @ kernel).sum(0), (gathered.flip(0) @ kernel).sum(0), gathered.mT @ dy
    assert_same(actual, expected, 1e-5)


def test_an_empty_table_gives_zeros():
    links, x = TritonLinks(torch.full((8, 200), -1, dtype=torch.int32)), torch.ones(200, 16)
    assert not links.product(x, torch.ones(8, 16, 16)).any()
    assert not links.kernel_gradient(x, x).any()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_relu_lets_nan_through():
    x = torch.full((4, 8), torch.nan)
    assert fused_normalise(torch.nn.BatchNorm1d(8), x, None, relu=True).isnan().all()
