"""Kernels that turn DCT coefficients into RGB pixels, with libjpeg's integer arithmetic."""

import triton
import triton.language as tl

from .fields import IMAGE_STRIDE, load_image_field


@triton.jit
def _split_eight(values: tl.tensor, BLOCKS: tl.constexpr) -> tuple:
    even, odd = tl.split(tl.reshape(values, (BLOCKS * 8, 2, 2, 2)))
    pair_04, pair_26 = tl.split(even)
    pair_15, pair_37 = tl.split(odd)
    x0, x4 = tl.split(pair_04)
    x2, x6 = tl.split(pair_26)
    x1, x5 = tl.split(pair_15)
    x3, x7 = tl.split(pair_37)
    return x0, x1, x2, x3, x4, x5, x6, x7


@triton.jit
def _transform_last_axis(values: tl.tensor, BLOCKS: tl.constexpr, SHIFT: tl.constexpr) -> tuple:
    """The Loeffler-Ligtenberg-Moschytz inverse DCT with 13-bit constants: libjpeg's `islow`."""
    x0, x1, x2, x3, x4, x5, x6, x7 = _split_eight(values, BLOCKS)
    rotation = (x2 + x6) * 4433
    rotated_6, rotated_2 = rotation - x6 * 15137, rotation + x2 * 6270
    total, difference = ((x0 + x4) << 13) + (1 << SHIFT - 1), ((x0 - x4) << 13) + (1 << SHIFT - 1)
    even_0, even_3 = total + rotated_2, total - rotated_2
    even_1, even_2 = difference + rotated_6, difference - rotated_6
    common = (x1 + x3 + x5 + x7) * 9633
    z1, z2 = (x7 + x1) * -7373, (x5 + x3) * -20995
    z3, z4 = common - (x7 + x3) * 16069, common - (x5 + x1) * 3196
    odd_0, odd_1 = x1 * 12299 + z1 + z4, x3 * 25172 + z2 + z3
    odd_2, odd_3 = x5 * 16819 + z2 + z4, x7 * 2446 + z1 + z3
    return (
        (even_0 + odd_0) >> SHIFT,
        (even_1 + odd_1) >> SHIFT,
        (even_2 + odd_2) >> SHIFT,
        (even_3 + odd_3) >> SHIFT,
        (even_3 - odd_3) >> SHIFT,
        (even_2 - odd_2) >> SHIFT,
        (even_1 - odd_1) >> SHIFT,
        (even_0 - odd_0) >> SHIFT,
    )


@triton.jit
def _clamp_byte(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), 255)


@triton.jit
def _pack_samples(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    word = _clamp_byte(a + 128) | _clamp_byte(b + 128) << 8
    word |= _clamp_byte(c + 128) << 16 | _clamp_byte(d + 128) << 24
    return word.to(tl.uint32).to(tl.uint64)


@triton.jit(do_not_specialize=["first_image", "programs_per_image"])
def invert_dct(
    images: tl.tensor,
    first_image: tl.tensor,
    programs_per_image: tl.tensor,
    quantization_tables: tl.tensor,
    coefficients: tl.tensor,
    sample_words: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Turn column-major blocks, in MCU order, into one plane per component, 8 samples per word."""
    index = tl.program_id(0) // programs_per_image
    image = images + (first_image + index) * IMAGE_STRIDE
    luma_x, luma_y = load_image_field(image, "luma_x"), load_image_field(image, "luma_y")
    blocks_per_mcu = load_image_field(image, "blocks_per_mcu")
    mcus_across = load_image_field(image, "column_count") * load_image_field(image, "mcus_per_tile")
    mcu_count = mcus_across * load_image_field(image, "row_count")
    block_start = load_image_field(image, "block_start")
    # A lane holds one column of a block in the first pass, and one row in the second.
    lanes = tl.arange(0, BLOCKS * 8)
    line, within_block = lanes & 7, (lanes & 7)[:, None] * 8 + tl.arange(0, 8)[None, :]

    first_block = tl.program_id(0) % programs_per_image * BLOCKS
    while first_block < mcu_count * blocks_per_mcu:
        block = first_block + (lanes >> 3)
        is_block = block < mcu_count * blocks_per_mcu
        mcu = (block.to(tl.uint32) // blocks_per_mcu.to(tl.uint32)).to(tl.int32)
        block_in_mcu = block - mcu * blocks_per_mcu
        component = tl.maximum(block_in_mcu - luma_x * luma_y + 1, 0)
        source = coefficients + ((block_start + block)[:, None] * 64 + within_block)
        scales = quantization_tables + ((index * 3 + component)[:, None] * 64 + within_block)
        columns = tl.load(source, is_block[:, None], 0).to(tl.int32) * tl.load(scales).to(tl.int32)

        y0, y1, y2, y3, y4, y5, y6, y7 = _transform_last_axis(columns, BLOCKS, 11)
        even = tl.join(tl.join(y0, y4), tl.join(y2, y6))
        odd = tl.join(tl.join(y1, y5), tl.join(y3, y7))
        rows = tl.permute(tl.reshape(tl.join(even, odd), (BLOCKS, 8, 8)), (0, 2, 1))
        x0, x1, x2, x3, x4, x5, x6, x7 = _transform_last_axis(rows, BLOCKS, 18)

        mcu_y = (mcu.to(tl.uint32) // mcus_across.to(tl.uint32)).to(tl.int32)
        mcu_x = mcu - mcu_y * mcus_across
        luma_row = (mcu_y * luma_y + (block_in_mcu >> (luma_x >> 1))) * 8 + line
        luma_word = (luma_row * mcus_across + mcu_x) * luma_x + (block_in_mcu & (luma_x - 1))
        chroma_word = block_in_mcu * mcu_count * 8 + (mcu_y * 8 + line) * mcus_across + mcu_x
        target = sample_words + (block_start * 8 + tl.where(component == 0, luma_word, chroma_word))
        tl.store(
            target, _pack_samples(x0, x1, x2, x3) | _pack_samples(x4, x5, x6, x7) << 32, is_block
        )
        first_block += programs_per_image * BLOCKS


@triton.jit
def _interpolate_chroma(
    near: tl.tensor, row_step: tl.tensor, column_step: tl.tensor, bias: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """libjpeg's triangle filter: 3/4 of the nearer sample and 1/4 of the next, on each axis."""
    total = 9 * tl.load(near, mask, 0).to(tl.int32)
    total += 3 * tl.load(near + column_step, mask, 0).to(tl.int32)
    total += 3 * tl.load(near + row_step, mask, 0).to(tl.int32)
    total += tl.load(near + (row_step + column_step), mask, 0).to(tl.int32)
    return (total + bias) >> 4


@triton.jit
def _get_chroma_step(position: tl.tensor, extent: tl.tensor, is_filtered: tl.tensor) -> tl.tensor:
    """Return the step to the second nearest chroma sample: -1, 1, or 0 at the image's border."""
    near = position >> 1
    far = tl.minimum(tl.maximum(near + (position & 1) * 2 - 1, 0), (extent - 1) >> 1)
    return tl.where(is_filtered, far - near, 0)


@triton.jit(do_not_specialize=["first_image", "programs_per_image"])
def convert_color(
    images: tl.tensor,
    first_image: tl.tensor,
    programs_per_image: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    PIXELS: tl.constexpr,
) -> None:
    """Upsample the chroma, and write each image's region as one RGB word per pixel."""
    image = images + (first_image + tl.program_id(0) // programs_per_image) * IMAGE_STRIDE
    luma_x, luma_y = load_image_field(image, "luma_x"), load_image_field(image, "luma_y")
    blocks_per_mcu = load_image_field(image, "blocks_per_mcu")
    chroma_tile_width = load_image_field(image, "mcus_per_tile") * 8
    chroma_pitch = load_image_field(image, "column_count") * chroma_tile_width
    chroma_size = chroma_pitch * load_image_field(image, "row_count") * 8
    luma_plane = samples + load_image_field(image, "block_start") * 64
    chroma_plane = luma_plane + chroma_size * luma_x * luma_y
    plane_top = load_image_field(image, "first_row") * 8 * luma_y
    plane_left = load_image_field(image, "first_column") * chroma_tile_width * luma_x
    top, left = load_image_field(image, "top"), load_image_field(image, "left")
    height, width = load_image_field(image, "height"), load_image_field(image, "width")
    region_width = load_image_field(image, "region_width")
    pixel_count = region_width * load_image_field(image, "region_height")
    output = pixels + load_image_field(image, "pixel_start")

    first_pixel = tl.program_id(0) % programs_per_image * PIXELS
    while first_pixel < pixel_count:
        index = first_pixel + tl.arange(0, PIXELS)
        mask = index < pixel_count
        row = (index.to(tl.uint32) // region_width.to(tl.uint32)).to(tl.int32)
        y, x = top + row, left + index - row * region_width
        luma_index = (y - plane_top) * (chroma_pitch * luma_x) + (x - plane_left)
        luma = tl.load(luma_plane + luma_index, mask, 0).to(tl.int32)
        if blocks_per_mcu == 1:
            cb = tl.full((PIXELS,), 128, tl.int32)
            cr = cb
        elif blocks_per_mcu == 3:
            cb = tl.load(chroma_plane + luma_index, mask, 0).to(tl.int32)
            cr = tl.load(chroma_plane + chroma_size + luma_index, mask, 0).to(tl.int32)
        else:
            # libjpeg replicates the chroma of 4:1:1, and halved chroma of at most 2 columns.
            is_filtered_x = (luma_x == 2) & (width > 4)
            is_filtered_y = (luma_y == 2) & ((luma_x == 1) | is_filtered_x)
            row_step = _get_chroma_step(y, height, is_filtered_y) * chroma_pitch
            column_step = _get_chroma_step(x, width, is_filtered_x)
            bias = tl.where(luma_y == 2, 8 - (x & 1), 4 + 4 * (x & 1))
            bias = tl.where(luma_x == 2, bias, 4 + 4 * (y & 1))
            near = chroma_plane + (
                ((y - plane_top) >> (luma_y >> 1)) * chroma_pitch
                + ((x - plane_left) >> (luma_x >> 1))
            )
            cb = _interpolate_chroma(near, row_step, column_step, bias, mask)
            cr = _interpolate_chroma(near + chroma_size, row_step, column_step, bias, mask)
        cb, cr = cb - 128, cr - 128
        red = _clamp_byte(luma + ((91881 * cr + 32768) >> 16))
        green = _clamp_byte(luma + ((32768 - 22554 * cb - 46802 * cr) >> 16))
        blue = _clamp_byte(luma + ((116130 * cb + 32768) >> 16))
        tl.store(output + index, red | green << 8 | blue << 16, mask)
        first_pixel += programs_per_image * PIXELS
