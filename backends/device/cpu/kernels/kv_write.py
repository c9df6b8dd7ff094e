"""Writes new keys and values into their KV blocks, in the format that those have."""

from mlx_driver.backends.device.cpu.kernels.formats import SIZES, Format, load, store
from mlx_driver.backends.device.cpu.kernels.ir import Code, Value
from mlx_driver.backends.device.cpu.kernels.jit import kernel
from mlx_driver.backends.device.cpu.kernels.pool import own_rows
from mlx_driver.backends.device.layout import BLOCK


def _quantize(x: Value, form: Format, packed: Value, scale_at: Value, bias_at: Value) -> None:
    """One group, spread evenly between its least and greatest element."""
    top, per_byte = (1 << form.bits) - 1, 8 // form.bits
    least = x.fold("min")
    store(bias_at, least, form.dtype)
    store(scale_at, (x.fold("max") - least) / top, form.dtype)
    scale, bias = (load(at, form.dtype, 0) for at in (scale_at, bias_at))  # As they were rounded.
    levels = ((x - bias) / scale.max(1e-30)).apply("rint").max(0).min(top).cast("fptosi", "i32")
    merged = levels.shuffle(range(0, x.lanes, per_byte))
    for i in range(1, per_byte):
        merged = merged | levels.shuffle(range(i, x.lanes, per_byte)) << i * form.bits
    packed.store(merged.cast("trunc", "i8"))


def _write_row(
    c: Code, source: Value, form: Format, dim: int, arrays: list[Value], slot: Value
) -> None:
    step = form.group or c.lanes
    out = arrays[0] + slot * form.size(dim)
    for at in range(0, dim, step):
        x = (source + at * 4).load("float", min(step, dim - at))
        if form.group:
            group = (slot * -(-dim // step) + at // step) * SIZES[form.dtype]
            places = out + at * form.bits // 8, arrays[1] + group, arrays[2] + group
            _quantize(x.resize(step), form, *places)
        else:
            store(out + at * SIZES[form.dtype], x, form.dtype)


@kernel("piipii" + "ppiiiiiii" + "iii")
def write(
    c: Code, k_form: Format, v_form: Format, k_dim: int, v_dim: int, *arguments: Value
) -> None:
    k, k_head, k_token, v, v_head, v_token, slots, blocks, block_size, *rest = arguments
    *offsets, heads, tokens, each = rest
    for token in own_rows(c, tokens, each):
        place = (slots + token * 8).load("i64")
        arrays = [blocks + place // BLOCK * block_size + offset for offset in offsets]
        for head in c.range(0, heads):
            slot = head * BLOCK + place % BLOCK
            _write_row(c, k + head * k_head + token * k_token, k_form, k_dim, arrays[:3], slot)
            _write_row(c, v + head * v_head + token * v_token, v_form, v_dim, arrays[3:], slot)
