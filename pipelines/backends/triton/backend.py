"""The consumer's half of the backend: copies staged batches and decodes them on side streams."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ...device import pin_memory, upload
from ...errors import SAMPLE_ERRORS, Unsuited
from ...reader import Sample
from ...ring import shared_array
from ...sampling.rng import RandomStreams
from ..base import Backend, Batch, BatchRequest, ReloadBatch, Stream
from ..settings import BackendSettings
from .augment import apply_steps
from .decoder import DeviceDecoder
from .records import PADDING_BYTES
from .resident import ResidentRecords
from .staging import Stager
from .verification import compare_with_cpu


class _PendingBatch(NamedTuple):
    """It keeps the batch's host and device buffers alive until `done`."""

    batch: Batch[np.ndarray]
    tables: np.void
    device_staging: torch.Tensor
    output: torch.Tensor
    unaugmented: torch.Tensor | None
    errors: torch.Tensor
    done: Any


class TritonBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        reader, device = settings.reader, settings.device
        assert reader.pack
        self._settings, self._reader, self._device = settings, reader, device
        self._cpu = settings.create_cpu_backend(augments=False)
        self._augmenter = settings.create_augmenter(device)
        self._resident = None
        if settings.cache:
            fraction = settings.device_cache_fraction
            self._resident = ResidentRecords.load_if_within_budget(reader.pack, device, fraction)
        self.claim = self._resident.claim if self._resident else None
        self._stager = Stager(
            settings, self._augmenter, self._resident.images if self._resident else None
        )
        self.row_bytes, self.staging_bytes = reader.sample_bytes, self._stager.staging_bytes
        self._decoder = DeviceDecoder(device, settings.interpolation == "bicubic", reader.shape[-1])
        self._is_damaged = shared_array((len(reader),), np.bool_)
        """The samples in which the kernels have found an invalid tile."""
        self._is_verified = False
        # torch.cpu has the same interface, as no-ops, for Triton's interpreter.
        self._runtime: Any = torch.get_device_module(device)
        with self._select_device():
            self._copy_stream, self._decode_stream = (
                self._runtime.Stream(priority=-1) for _ in range(2)
            )
            self._decode_stream.wait_stream(self._runtime.current_stream())

    def load_batch(self, request: BatchRequest) -> None:
        is_damaged = self._is_damaged[request.indices]
        rows = np.flatnonzero(~self._stager.stage_batch(request, is_damaged))
        if len(rows):
            with suppress(*SAMPLE_ERRORS):  # `load_row` reports them.
                self._reader.advise(request.indices[rows].tolist(), request.rng.select_rows(rows))
        for row in rows.tolist():
            error = ValueError("a tile of its record is damaged") if is_damaged[row] else None
            request.load_row(row, error)

    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        self._cpu.load_sample(sample, rng, row)

    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        with pin_memory(memory, self._device), ExitStack() as stack:
            if self._device.type == "cuda":
                stack.callback(self._copy_stream.synchronize)
                stack.callback(self._decode_stream.synchronize)
            # Decoding ahead gains nothing in the interpreter, which is synchronous.
            launched = map(self._launch_batch, batches)
            current = next(launched)
            while True:
                following = next(launched) if self._device.type == "cuda" else None
                yield self._complete_batch(current)
                current = following or next(launched)

    def _select_device(self) -> Any:
        """Triton launches on the current device."""
        return torch.cuda.device(self._device if self._device.type == "cuda" else -1)

    def _launch_batch(self, batch: Batch[np.ndarray]) -> _PendingBatch:
        assert batch.staging is not None
        tables, runtime = self._stager.get_tables(batch.staging), self._runtime
        used_bytes = int(tables["used_bytes"]) + PADDING_BYTES
        host_staging = torch.from_numpy(batch.staging[: used_bytes + -used_bytes % 4])
        # The scratch memory outlives this call, so it must not become an inference tensor.
        with self._select_device(), torch.inference_mode(False):
            with runtime.stream(self._copy_stream):
                staging = host_staging.to(self._device, non_blocking=True)
            self._decode_stream.wait_stream(self._copy_stream)
            with runtime.stream(self._decode_stream):
                try:
                    output, errors = self._decode_records(batch, tables, staging)
                    self._copy_host_rows(batch, tables, output)
                    unaugmented = None if self._is_verified else output.clone()
                    output = self._augment(output, tables, staging)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    raise Unsuited(f"Triton cannot run its kernels: {error}") from error
                host_errors = errors.to("cpu", non_blocking=True)
                (done := runtime.Event()).record()
        return _PendingBatch(batch, tables, staging, output, unaugmented, host_errors, done)

    def _view_table(self, staging: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        field, offset = self._stager.layout.fields[name][:2]  # type: ignore[index]
        return staging[offset : offset + field.itemsize].view(dtype)

    def _decode_records(
        self, batch: Batch[np.ndarray], tables: np.void, staging: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output = staging.new_empty(batch.data.shape)
        groups = tables["groups"][: tables["group_count"]]
        errors = staging.new_empty(int(groups["image_count"].sum()), dtype=torch.int32)
        records = self._resident.buffer if self._resident else staging
        images, crops = (
            self._view_table(staging, name, torch.int64) for name in ("images", "crops")
        )
        size, is_warp = tuple(tables["size"].tolist()), bool(tables["is_warp"])
        for group in groups:
            self._decoder.decode_group(group, records, images, crops, size, is_warp, output, errors)
        return output, errors

    def _copy_host_rows(
        self, batch: Batch[np.ndarray], tables: np.void, output: torch.Tensor
    ) -> None:
        """Copy what the workers computed: dense targets, and the samples of the `cpu` path."""
        if target_bytes := self._reader.target_bytes:
            targets = np.ascontiguousarray(batch.data[:, -target_bytes:])
            output[:, -target_bytes:] = upload(targets, self._device)
        if len(rows := np.flatnonzero(~tables["is_staged"][: len(output)])):
            output[upload(rows, self._device)] = upload(batch.data[rows], self._device)

    def _augment(
        self, output: torch.Tensor, tables: np.void, staging: torch.Tensor
    ) -> torch.Tensor:
        if not (self._augmenter and self._augmenter.step_count):
            return output
        shape, host_steps = self._reader.shape, tables["steps"][: len(output)]
        steps = self._view_table(staging, "steps", torch.float32).view(-1, *host_steps.shape[1:])
        pixels = output[:, : math.prod(shape)].contiguous().view(len(output), -1, *shape[-3:])
        pixels = apply_steps(
            pixels, steps[: len(output)], host_steps, self._augmenter.style
        ).flatten(1)
        if not self._reader.target_bytes:
            return pixels
        output[:, : pixels.shape[1]] = pixels
        return output

    def _complete_batch(self, pending: _PendingBatch) -> Batch[torch.Tensor]:
        batch, tables = pending.batch, pending.tables
        # The launch was one step ago, and its stream does not wait for the training step.
        pending.done.synchronize()
        is_staged = tables["is_staged"][: len(batch.indices)]
        staged_count = int(is_staged.sum())
        if (errors := pending.errors.numpy()).any():
            crops = tables["crops"][: staged_count * self._reader.records_per_sample]
            rows = crops["output_offset"][errors[crops["image"]] != 0] // self.row_bytes
            self._is_damaged[batch.indices[rows]] = True
            raise ReloadBatch
        if pending.unaugmented is not None and staged_count and not self._is_verified:
            pixels = pending.unaugmented.cpu().numpy()
            compare_with_cpu(self._settings, self._cpu, batch, np.flatnonzero(is_staged), pixels)
            self._is_verified = True
        self._settings.decode_counts.update(triton=staged_count, cpu=len(is_staged) - staged_count)
        if pending.output.is_cuda:
            pending.output.record_stream(torch.cuda.current_stream(self._device))
        output = pending.output.view(-1, *self._reader.output_shape)
        return Batch(output, batch.indices, batch.mirrored, batch.epoch, batch.positions)
