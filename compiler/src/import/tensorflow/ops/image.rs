//! Resizing, patches and non-maximum suppression.

use super::{
    super::call::{Call, count, exactly},
    Rule::*,
    Rules,
    array::dynamic_slice,
    layers::{padded, steps},
};
use crate::{
    Result,
    error::ensure,
    import::lower::{self, table_len, window::Sliding},
    ir::{Builder, Compare, DType, Dim, Interpolation, Op, Tensor, Value},
};

pub(super) const RULES: Rules = &[
    ("ResizeBilinear", One(|b, n| resize(b, n, Interpolation::Bilinear))),
    ("ResizeNearestNeighbor", One(|b, n| resize(b, n, Interpolation::Nearest))),
    ("ResizeBicubic", One(bicubic)),
    ("ExtractImagePatches", One(patches)),
    ("NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5", Many(suppress)),
];

fn resize(b: &mut Builder, n: &Call, mode: Interpolation) -> Result<Value> {
    let x = if mode == Interpolation::Bilinear { b.cast(n.input(0)?, DType::F32)? } else { n.input(0)? };
    let (align_corners, half_pixel) = (n.flag("align_corners")?, n.flag("half_pixel_centers")?);
    ensure!(!(align_corners && half_pixel), InvalidModel, "it both aligns corners and centres pixels");
    b.op(Op::Resize { size: exactly(&n.sizes(b, 1)?)?, mode, align_corners, half_pixel }, &[x])
}

/// Each axis in turn is multiplied by a matrix of weights.
fn bicubic(b: &mut Builder, n: &Call) -> Result<Value> {
    let (mut x, size) = (b.cast(n.input(0)?, DType::F32)?, exactly::<_, 2>(&n.sizes(b, 1)?)?);
    lower::dims::<4>(b, x)?;
    for (axis, len) in [1, 2].into_iter().zip(size) {
        let weights =
            cubic_weights(lower::size(b, x, axis)?, len, n.flag("align_corners")?, n.flag("half_pixel_centers")?)?;
        let (weights, rows) = (b.constant(weights), b.move_axis(x, axis, 3)?);
        let resized = b.op(Op::MatMul { transpose_a: false, transpose_b: true }, &[rows, weights])?;
        x = b.move_axis(resized, 3, axis)?;
    }
    Ok(x)
}

/// `[to, from]`. With centred pixels TensorFlow takes Keys's kernel, and leaves out the taps beyond the edge. Without,
/// it takes a sharper one, and repeats the edge. Either way it rounds positions to 1/1024 of a pixel.
fn cubic_weights(from: usize, to: usize, align_corners: bool, half_pixel: bool) -> Result<Tensor> {
    ensure!(from > 0 && to > 0, InvalidModel, "the image is empty");
    let inset = usize::from(align_corners && to > 1);
    let (scale, a) = ((from - inset) as f32 / (to - inset) as f32, if half_pixel { -0.5 } else { -0.75 });
    let kernel = |d: f32| {
        if d <= 1.0 { ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0 } else { a * (((d - 5.0) * d + 8.0) * d - 4.0) }
    };
    let mut weights = vec![0.0; table_len(&[to, from])?];
    for (at, row) in weights.chunks_mut(from).enumerate() {
        let source = if half_pixel { (at as f32 + 0.5) * scale - 0.5 } else { at as f32 * scale };
        let fraction = ((source - source.floor()) * 1024.0).round_ties_even() / 1024.0;
        for tap in -1..=2 {
            let place = source.floor() as i64 + tap;
            let nearest = place.clamp(0, from as i64 - 1);
            if place == nearest || !half_pixel {
                row[nearest as usize] += kernel((tap as f32 - fraction).abs());
            }
        }
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight /= total);
    }
    Ok(Tensor::new(&[to, from], weights))
}

/// Gathers the rows of every patch, and then their columns.
fn patches(b: &mut Builder, n: &Call) -> Result<Value> {
    let (x, setting) = (n.input(0)?, |name| steps(n, &n.list(name)?.ints, 2));
    let ([batch, height, width, channels], kernel) = (lower::dims(b, x)?, setting("ksizes")?);
    let sliding = Sliding { strides: setting("strides")?, dilations: setting("rates")?, ..Sliding::dense(2) };
    let sliding = padded(n, sliding, &[height, width], &kernel)?;
    let mut x = b.pad(x, &[[0; 2], sliding.padding[0], sliding.padding[1], [0; 2]], None)?;
    let mut counts = [0; 2];
    for axis in 0..2 {
        let (stride, rate, taps) = (sliding.strides[axis], sliding.dilations[axis], kernel[axis]);
        let room = lower::size(b, x, axis + 1)?.checked_sub(sliding.reach(axis, taps));
        counts[axis] = room.map_or(0, |room| room / stride + 1);
        let len = table_len(&[counts[axis], taps])?;
        // Patches that tile the image are already in order.
        x = if (stride, rate) == (taps, 1) {
            b.slice(x, axis + 1, 0, len)?
        } else {
            let indices = b.indices((0..len).map(|at| at / taps * stride + at % taps * rate));
            b.gather(x, indices, axis + 1)?
        };
    }
    let ([rows, columns], patch_row) = (counts.map(Dim::Fixed), channels.times(Dim::Fixed(kernel[1])));
    let x = b.reshape(x, &[batch.times(rows), Dim::Fixed(kernel[0]), columns, patch_row])?;
    let x = b.transpose(x, &[0, 2, 1, 3])?;
    b.reshape(x, &[batch, rows, columns, patch_row.times(Dim::Fixed(kernel[0]))])
}

fn suppress(b: &mut Builder, n: &Call) -> Result<Vec<Value>> {
    let ([boxes, scores], limit) = (n.first()?, count(n.int(b, 2)?)?);
    let score_threshold = if n.inputs.len() > 4 { n.float(b, 4)? as f32 } else { f32::MIN };
    ensure!(n.inputs.len() < 6 || n.float(b, 5)? == 0.0, UnsupportedOps, "soft suppression");
    let op = Op::NonMaxSuppression { limit, iou_threshold: n.float(b, 3)? as f32, score_threshold };
    let [mut indices, found] = exactly(&b.op_many(op, &[boxes, scores])?)?;
    if !n.flag("pad_to_max_output_size")? {
        let zero = b.scalar(DType::I32, 0.0);
        indices = dynamic_slice(b, indices, 0, zero, found)?;
    }
    if n.op() != "NonMaxSuppressionV5" {
        return Ok(vec![indices, found]);
    }
    let (places, chosen) = (lower::index::positions(b, indices, 0)?, b.gather(scores, indices, 0)?);
    let is_real = b.compare(Compare::Less, places, found)?;
    Ok(vec![indices, b.select(is_real, chosen, 0.0)?, found])
}
