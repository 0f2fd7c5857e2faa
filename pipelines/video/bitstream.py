"""Reads packet headers, to find where decoding can start without changing any frame.

A container's key frame flag is not sufficient: it also marks gradual refresh points.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any


class IrregularStreamError(Exception):
    """The headers do not prove that each packet is one frame, decodable from a key frame."""


class PacketParser:
    """For an intra-only codec. Subclasses handle the codecs that have inter prediction."""

    can_skip_nonreference = False
    """Whether FFmpeg's `skip_frame=NONREF` leaves all other frames unchanged."""
    probe_frame_count = 1
    """How many frames to decode, to check the timestamps against the display order."""

    def __init__(self, decoder: Any) -> None:
        self._extradata: bytes = decoder.extradata or b""

    def is_random_access_point(self, data: memoryview) -> bool:
        """Raises IrregularStreamError, or IndexError for a truncated header."""
        return True

    def validate_timestamps(self, timestamps: Sequence[Any]) -> None:
        """Check each packet's `pts` against the display order in the parsed headers."""


class _BitReader:
    def __init__(self, payload: bytes) -> None:
        payload = payload.replace(b"\0\0\3", b"\0\0")  # Emulation prevention.
        self._bits, self._size = int.from_bytes(payload), 8 * len(payload)

    def read_bits(self, count: int) -> int:
        if count > self._size:
            raise IrregularStreamError
        self._size -= count
        value, self._bits = divmod(self._bits, 1 << self._size)
        return value

    def read_exp_golomb(self) -> int:
        return self.read_bits(2 * (self._size - self._bits.bit_length()) + 1) - 1


class _JpegParser(PacketParser):
    _QUANTIZATION_TABLE = re.compile(b"\xff\xdb")

    def is_random_access_point(self, data: memoryview) -> bool:
        if not self._QUANTIZATION_TABLE.search(data):  # It uses the tables of an earlier frame.
            raise IrregularStreamError
        return True


class _NalParser(PacketParser):
    can_skip_nonreference = True
    _LENGTH_SIZE_OFFSET: int

    def __init__(self, decoder: Any) -> None:
        super().__init__(decoder)
        if self._extradata[:1] != b"\1":  # Annex B start codes instead of length prefixes.
            raise IrregularStreamError
        self._length_size = (self._extradata[self._LENGTH_SIZE_OFFSET] & 3) + 1

    def _split_units(self, data: memoryview) -> list[memoryview]:
        units, end, size = [], 0, len(data)
        while end < size:
            start = end + self._length_size
            end = start + int.from_bytes(data[end:start])
            units.append(data[start:end])
        return units

    def _validate_parameter_set(self, unit: memoryview) -> None:
        """A seek would miss a parameter set that replaces one in the container's header."""
        if bytes(unit) not in self._extradata:
            raise IrregularStreamError


class _H264Parser(_NalParser):
    _LENGTH_SIZE_OFFSET = 4
    _SLICE, _IDR_SLICE, _SEI, _SPS, _PPS = 1, 5, 6, 7, 8
    _HIGH_PROFILES = (100, 110, 122)
    # In the 4:4:4 profiles, FFmpeg's output depends on the x264 version in the first packet.
    _PROFILES = (66, 77, 88, *_HIGH_PROFILES)
    # A muxer that guesses timestamps does so throughout, so the first packets reveal it.
    _ORDERED_PACKET_COUNT = 24

    def __init__(self, decoder: Any) -> None:
        super().__init__(decoder)
        if self._extradata[1] not in self._PROFILES or self._extradata[5] & 31 != 1:
            raise IrregularStreamError
        sps_size = int.from_bytes(self._extradata[6:8])
        self._parse_sps(_BitReader(self._extradata[12 : 8 + sps_size]))
        self._display_order: list[tuple[int, int]] = []
        self._idr_count = self._reference_order = 0

    def _parse_sps(self, sps: _BitReader) -> None:
        """Read from seq_parameter_set_id to frame_mbs_only_flag (H.264 7.3.2.1.1)."""
        sps.read_exp_golomb()
        if self._extradata[1] in self._HIGH_PROFILES:
            for _ in range(3):  # The chroma format and the bit depths.
                sps.read_exp_golomb()
            if sps.read_bits(2) & 1:
                for size in (16,) * 6 + (64,) * 2:
                    self._skip_scaling_list(sps, size * sps.read_bits(1))
        self._frame_number_bits = sps.read_exp_golomb() + 4
        order_type = sps.read_exp_golomb()
        self._order_bits = sps.read_exp_golomb() + 4 if order_type == 0 else 0
        sps.read_exp_golomb()
        sps.read_bits(1)
        sps.read_exp_golomb()
        sps.read_exp_golomb()
        if order_type == 1 or not sps.read_bits(1):  # A packet may then hold a single field.
            raise IrregularStreamError

    @staticmethod
    def _skip_scaling_list(sps: _BitReader, size: int) -> None:
        scale = 8
        for _ in range(size):
            code = sps.read_exp_golomb()
            if not (scale := (scale + ((code + 1) // 2 if code & 1 else -code // 2)) % 256):
                return

    def _record_display_order(self, unit: memoryview) -> None:
        """Compute the picture order count from a slice header (H.264 8.2.1.1)."""
        if not self._order_bits:  # Frames are displayed in decoding order.
            self._display_order.append((0, len(self._display_order)))
            return
        header = _BitReader(bytes(unit[1:17]))
        for _ in range(3):  # first_mb_in_slice, slice_type and pic_parameter_set_id
            header.read_exp_golomb()
        header.read_bits(self._frame_number_bits)
        if unit[0] & 31 == self._IDR_SLICE:
            header.read_exp_golomb()
            self._idr_count, self._reference_order = self._idr_count + 1, 0
        low_bits, period = header.read_bits(self._order_bits), 1 << self._order_bits
        highest = self._reference_order + period // 2
        order = highest - (highest - low_bits) % period
        if unit[0] >> 5:  # nal_ref_idc
            self._reference_order = order
        self._display_order.append((self._idr_count, order))

    def validate_timestamps(self, timestamps: Sequence[Any]) -> None:
        displayed = [pts for _, pts in sorted(zip(self._display_order, timestamps, strict=False))]
        if displayed != sorted(displayed):
            raise IrregularStreamError

    def is_random_access_point(self, data: memoryview) -> bool:
        picture_count, is_exact = 0, False
        for unit in self._split_units(data):
            unit_type = unit[0] & 31
            if unit_type in (self._SLICE, self._IDR_SLICE):
                if not unit[1] >> 7:  # first_mb_in_slice > 0
                    continue
                picture_count += 1
                if len(self._display_order) < self._ORDERED_PACKET_COUNT:
                    self._record_display_order(unit)
                if is_exact:  # The recovery point must be intra-coded: slice_type 2 or 7.
                    is_exact = unit[1] >> 4 == 0b1011 or unit[1] == 0b10001000
                is_exact |= unit_type == self._IDR_SLICE
            elif unit_type == self._SEI:
                # A recovery point with recovery_frame_cnt == 0 and exact_match_flag == 1.
                is_exact = is_exact or (unit[1] == 6 and unit[3] >> 6 == 0b11)
            elif unit_type in (self._SPS, self._PPS):
                self._validate_parameter_set(unit)
        if picture_count != 1:
            raise IrregularStreamError
        return is_exact


class _HevcParser(_NalParser):
    _LENGTH_SIZE_OFFSET = 21
    _IDR_OR_CRA, _PARAMETER_SETS, _FIRST_NON_VCL = (19, 20, 21), (32, 33, 34), 32
    # After a broken link or an end of sequence, the decoder drops leading pictures.
    _SPLICE_POINTS = (16, 17, 18, 36, 37)
    probe_frame_count = 8

    def __init__(self, decoder: Any) -> None:
        super().__init__(decoder)
        self._decoder = decoder

    def validate_timestamps(self, timestamps: Sequence[Any]) -> None:
        if self._decoder.has_b_frames and timestamps == sorted(timestamps):
            raise IrregularStreamError

    def is_random_access_point(self, data: memoryview) -> bool:
        picture_count, is_exact = 0, False
        for unit in self._split_units(data):
            unit_type = unit[0] >> 1 & 63
            if unit_type in self._SPLICE_POINTS:
                raise IrregularStreamError
            if unit_type < self._FIRST_NON_VCL:
                picture_count += unit[2] >> 7  # first_slice_segment_in_pic_flag
                is_exact = unit_type in self._IDR_OR_CRA
                # A higher sub-layer may refer to a "non-reference" picture (H.265 7.4.2.2).
                if unit[1] & 7 > 1:
                    self.can_skip_nonreference = False
            elif unit_type in self._PARAMETER_SETS:
                self._validate_parameter_set(unit)
        if picture_count != 1:
            raise IrregularStreamError
        return is_exact


class _Vp9Parser(PacketParser):
    def is_random_access_point(self, data: memoryview) -> bool:
        flags = data[0] << (data[0] >> 4 & 3 == 3)  # Profile 3 has a reserved bit.
        show_existing_frame, is_inter_frame, show_frame = flags & 8, flags & 4, flags & 2
        is_superframe = data[-1] >> 5 == 0b110
        if not (show_existing_frame or show_frame or is_superframe):
            raise IrregularStreamError
        return not (show_existing_frame or is_inter_frame)


class _Av1Parser(PacketParser):
    _SEQUENCE_HEADER, _FRAME_HEADERS = 1, (3, 6)

    def is_random_access_point(self, data: memoryview) -> bool:
        offset, has_sequence_header = 0, False
        while True:
            header = data[offset]
            offset += 2 if header & 4 else 1  # obu_extension_flag
            size = 0
            if header & 2:  # obu_has_size_field, in LEB128
                for shift in range(0, 56, 7):
                    size |= (data[offset] & 127) << shift
                    offset += 1
                    if data[offset - 1] < 128:
                        break
            if header >> 3 in self._FRAME_HEADERS:
                # show_existing_frame == 0, frame_type == KEY_FRAME and show_frame == 1.
                return has_sequence_header and data[offset] >> 4 == 0b0001
            has_sequence_header |= header >> 3 == self._SEQUENCE_HEADER
            offset += size


PARSERS: dict[str, Callable[[Any], PacketParser]] = {
    "h264": _H264Parser,
    "hevc": _HevcParser,
    "vp9": _Vp9Parser,
    "av1": _Av1Parser,
    "mjpeg": _JpegParser,
    "prores": PacketParser,
}
