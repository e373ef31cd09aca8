//! Resizing and patches.

use std::f32::consts::PI;

use super::{
    super::call::{Call, exactly},
    Rule::*,
    Rules,
    layers::{padded, steps},
};
use crate::{
    Result,
    error::{ensure, refuse},
    import::lower::{self, table_len, window::Sliding},
    ir::{Builder, DType, Dim, Interpolation, Op, Tensor, Value},
};

pub(super) const RULES: Rules = &[
    ("ResizeBilinear", One(|b, n| resize(b, n, Interpolation::Bilinear))),
    ("ResizeNearestNeighbor", One(|b, n| resize(b, n, Interpolation::Nearest))),
    ("ResizeBicubic", One(|b, n| resample(b, n, bicubic))),
    ("ResizeArea", One(|b, n| resample(b, n, area))),
    ("ScaleAndTranslate", One(|b, n| resample(b, n, filtered))),
    ("ExtractImagePatches", One(patches)),
];

fn resize(b: &mut Builder, n: &Call, mode: Interpolation) -> Result<Value> {
    let x = if mode == Interpolation::Bilinear { b.cast(n.input(0)?, DType::F32)? } else { n.input(0)? };
    let (align_corners, half_pixel) = (n.flag("align_corners")?, n.flag("half_pixel_centers")?);
    ensure!(!(align_corners && half_pixel), InvalidModel, "it both aligns corners and centres pixels");
    b.op(Op::Resize { size: exactly(&n.sizes(b, 1)?)?, mode, align_corners, half_pixel }, &[x])
}

/// One spatial axis of an image, and its length before and after.
#[derive(Clone, Copy)]
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
}

impl Stretch {
    /// Source pixels per result pixel.
    fn scale(self, n: &Call) -> Result<f32> {
        let inset = usize::from(n.flag("align_corners")? && self.to > 1);
        Ok((self.from - inset) as f32 / (self.to - inset) as f32)
    }
}

/// Given a result pixel's place, fills in the weight of each source pixel.
type Taps = Box<dyn Fn(f32, &mut [f32])>;

/// Multiplies each axis in turn by a matrix of weights, whose rows are scaled to sum to one.
fn resample(b: &mut Builder, n: &Call, method: fn(&Builder, &Call, Stretch) -> Result<Taps>) -> Result<Value> {
    let mut x = b.cast(n.input(0)?, DType::F32)?;
    for (axis, to) in exactly::<_, 2>(&n.sizes(b, 1)?)?.into_iter().enumerate() {
        let from = lower::size(b, x, axis + 1)?;
        ensure!(from > 0 && to > 0, InvalidModel, "the image is empty");
        let (taps, mut weights) = (method(b, n, Stretch { axis, from, to })?, vec![0.0; table_len(&[to, from])?]);
        for (at, row) in weights.chunks_mut(from).enumerate() {
            taps(at as f32, row);
            let total: f32 = row.iter().sum();
            row.iter_mut().filter(|_| total != 0.0).for_each(|weight| *weight /= total);
        }
        let (weights, rows) = (b.constant(Tensor::new(&[to, from], weights)), b.move_axis(x, axis + 1, 3)?);
        let resized = b.op(Op::MatMul { transpose_a: false, transpose_b: true }, &[rows, weights])?;
        x = b.move_axis(resized, 3, axis + 1)?;
    }
    Ok(x)
}

/// The cubic kernel with the parameters of Mitchell and Netravali, at a distance.
fn cubic(b: f32, c: f32, d: f32) -> f32 {
    let [cube, square, linear, constant] = match d {
        ..1.0 => [12.0 - 9.0 * b - 6.0 * c, 12.0 * b + 6.0 * c - 18.0, 0.0, 6.0 - 2.0 * b],
        1.0..2.0 => [-b - 6.0 * c, 6.0 * b + 30.0 * c, -12.0 * b - 48.0 * c, 8.0 * b + 24.0 * c],
        _ => [0.0; 4],
    };
    (((cube * d + square) * d + linear) * d + constant) / 6.0
}

/// With centred pixels TensorFlow takes Keys's kernel, and leaves out the taps beyond the edge. Without, it takes a
/// sharper one, and repeats the edge. Either way it rounds positions to 1/1024 of a pixel.
fn bicubic(_: &Builder, n: &Call, stretch: Stretch) -> Result<Taps> {
    let (scale, is_centred) = (stretch.scale(n)?, n.flag("half_pixel_centers")?);
    Ok(Box::new(move |at, row| {
        let source = if is_centred { (at + 0.5) * scale - 0.5 } else { at * scale };
        let fraction = ((source - source.floor()) * 1024.0).round_ties_even() / 1024.0;
        for tap in -1..=2 {
            let place = source.floor() as i64 + tap;
            let nearest = place.clamp(0, row.len() as i64 - 1);
            if place == nearest || !is_centred {
                row[nearest as usize] += cubic(0.0, if is_centred { 0.5 } else { 0.75 }, (tap as f32 - fraction).abs());
            }
        }
    }))
}

/// A source pixel weighs as much as it overlaps the result pixel. The last one goes on past the edge.
fn area(_: &Builder, n: &Call, stretch: Stretch) -> Result<Taps> {
    let scale = stretch.scale(n)?;
    ensure!(scale > 0.0, UnsupportedOps, "it aligns the corners of a single pixel");
    Ok(Box::new(move |at, row| {
        let (start, end) = (at * scale, (at + 1.0) * scale);
        for place in start as usize..end.ceil() as usize {
            row[place.min(row.len() - 1)] += end.min(place as f32 + 1.0) - start.max(place as f32);
        }
    }))
}

/// `tf.image.resize` with antialiasing, or with one of the wider kernels.
fn filtered(b: &Builder, n: &Call, stretch: Stretch) -> Result<Taps> {
    fn lanczos(radius: f32, d: f32) -> f32 {
        let sinc = |x: f32| if x < 1e-3 { 1.0 } else { libm::sinf(PI * x) / (PI * x) };
        if d <= radius { sinc(d) * sinc(d / radius) } else { 0.0 }
    }
    let kernel: fn(f32) -> f32 = match &*n.text_or("kernel_type", "lanczos3")?.to_lowercase() {
        "triangle" => |d| (1.0 - d).max(0.0),
        "box" => |d| (f32::from(d < 0.5) + f32::from(d <= 0.5)) / 2.0,
        "gaussian" => |d| if d < 1.5 { libm::expf(-2.0 * d * d) } else { 0.0 },
        "keyscubic" => |d| cubic(0.0, 0.5, d),
        "mitchellcubic" => |d| cubic(1.0 / 3.0, 1.0 / 3.0, d),
        "lanczos1" => |d| lanczos(1.0, d),
        "lanczos3" => |d| lanczos(3.0, d),
        "lanczos5" => |d| lanczos(5.0, d),
        other => refuse!(UnsupportedOps, "kernel {other:?}"),
    };
    let setting = |input| exactly::<_, 2>(&n.constant(b, input)?.to_f64s()).map(|pair| pair[stretch.axis] as f32);
    let (scale, shift) = (1.0 / setting(2)?, setting(3)?);
    let width = if n.flag_or("antialias", true)? { scale.max(1.0) } else { 1.0 };
    Ok(Box::new(move |at, row| {
        let centre = (at + 0.5) * scale - scale * shift;
        if (0.0..=row.len() as f32).contains(&centre) {
            for (place, weight) in row.iter_mut().enumerate() {
                *weight = kernel((place as f32 + 0.5 - centre).abs() / width);
            }
        }
    }))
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
