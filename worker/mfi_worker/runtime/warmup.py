"""Compiles the core's kernels and the worker's own ahead of their first use."""

import numpy as np

import mfi_core
from mfi_worker.model.pipeline_config import ExtractionConfig, PipelineConfig
from mfi_worker.model.records import Dictionaries, RecordBatch
from mfi_worker.serde.decoder import compile_decoder_kernels
from mfi_worker.stream.sessions import SessionAggregator
from mfi_worker.stream.snapshot import SessionSnapshot


def compile_kernels() -> None:
    """Compiles all kernels, or loads them from the cache."""
    mfi_core.compile_kernels()
    compile_decoder_kernels()
    _compile_session_kernels()


def _compile_session_kernels() -> None:
    extraction = ExtractionConfig("", None, (), None, (), (), None, None, None, 1, None)
    config = PipelineConfig(extraction, "baskets", 1, 1, 0, None, 1, 1, None)
    zeros = np.zeros(1, np.int64)
    aggregator = SessionAggregator(config, SessionSnapshot(), Dictionaries())
    aggregator.add_records(RecordBatch.from_baskets(mfi_core.Baskets.of([["a"]]), zeros, zeros), [])
    SessionAggregator(config, aggregator.take_snapshot(), Dictionaries()).close_all_sessions()
