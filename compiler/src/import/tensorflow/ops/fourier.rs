//! Discrete Fourier transforms, as products with constant matrices.

use std::f64::consts::TAU;

use super::{
    super::{
        call::{Call, last_axis},
        datum::Datum,
    },
    Rule::*,
    Rules,
    complex::{self, Pair, pair},
};
use crate::{
    Result,
    error::ensure,
    import::lower::{self, table_len},
    ir::{Builder, DType, Dim, Tensor, Value, product},
};

/// Longer transforms go in two stages, whose matrices have about as many elements as the signal.
const MAX_DIRECT: usize = 128;

pub(super) const RULES: Rules = &[
    (
        "FFT FFT2D FFT3D IFFT IFFT2D IFFT3D",
        Data(|b, n| {
            let z = pair(n, 0)?;
            let axes = transformed_axes(b, n, z[0])?;
            Ok(vec![Datum::Complex(along_each(b, z, axes, n.op().starts_with('I'))?)])
        }),
    ),
    (
        "RFFT RFFT2D RFFT3D",
        Data(|b, n| {
            let x = n.input(0)?;
            let (axes, lens) = (transformed_axes(b, n, x)?, lengths(b, n)?);
            let x = axes.clone().zip(lens).try_fold(x, |x, (axis, len)| fitted(b, x, axis, len))?;
            let z = real_transform(b, x)?;
            Ok(vec![Datum::Complex(along_each(b, z, axes.start..axes.end - 1, false)?)])
        }),
    ),
    ("IRFFT IRFFT2D IRFFT3D", Data(inverse_real_transform)),
];

fn axis_count(n: &Call) -> usize {
    1 + usize::from(n.op().ends_with("2D")) + 2 * usize::from(n.op().ends_with("3D"))
}

fn transformed_axes(b: &Builder, n: &Call, x: Value) -> Result<std::ops::Range<usize>> {
    Ok(lower::axis(-(axis_count(n) as i64), b.rank(x))?..b.rank(x))
}

fn lengths(b: &Builder, n: &Call) -> Result<Vec<usize>> {
    let lens = n.sizes(b, 1)?;
    ensure!(lens.len() == axis_count(n) && !lens.contains(&0), InvalidModel, "its lengths are {lens:?}");
    Ok(lens.into_vec())
}

/// Cut, or padded with zeros, to a length.
pub(super) fn fitted(b: &mut Builder, x: Value, axis: usize, len: usize) -> Result<Value> {
    let (have, mut amounts) = (lower::size(b, x, axis)?, vec![[0; 2]; b.rank(x)]);
    amounts[axis][1] = len.saturating_sub(have);
    let x = b.slice(x, axis, 0, have.min(len))?;
    b.pad(x, &amounts, None)
}

fn both(b: &mut Builder, [real, imaginary]: Pair, f: impl Fn(&mut Builder, Value) -> Result<Value>) -> Result<Pair> {
    Ok([f(b, real)?, f(b, imaginary)?])
}

/// The first half of the spectrum of a real signal on the last axis. The rest would mirror it.
pub(super) fn real_transform(b: &mut Builder, x: Value) -> Result<Pair> {
    let axis = last_axis(b, x)?;
    let len = lower::size(b, x, axis)?;
    transform(b, x, None, len / 2 + 1, false)
}

/// Each bin but the first and the middle one also stands for its mirror image, so it counts twice.
fn inverse_real_transform(b: &mut Builder, n: &Call) -> Result<Vec<Datum>> {
    let mut z = pair(n, 0)?;
    let (axes, lens) = (transformed_axes(b, n, z[0])?, lengths(b, n)?);
    for (axis, &len) in axes.clone().zip(&lens) {
        z = both(b, z, |b, part| fitted(b, part, axis, len))?;
    }
    let z = along_each(b, z, axes.start..axes.end - 1, true)?;
    let len = table_len(&lens[lens.len() - 1..])?;
    let share = |bin: usize| if bin == 0 || 2 * bin == len { 1.0 } else { 2.0 * f32::from(2 * bin < len) };
    let shares = b.constant(Tensor::vector((0..len).map(share).collect()));
    let [real, imaginary] = both(b, z, |b, part| b.mul(part, shares))?;
    Ok(vec![Datum::Tensor(transform(b, real, Some(imaginary), len, true)?[0])])
}

fn along_each(b: &mut Builder, mut z: Pair, axes: std::ops::Range<usize>, inverse: bool) -> Result<Pair> {
    let last = last_axis(b, z[0])?;
    for axis in axes {
        let [real, imaginary] = both(b, z, |b, part| b.move_axis(part, axis, last))?;
        let spectrum = transform(b, real, Some(imaginary), lower::size(b, real, last)?, inverse)?;
        z = both(b, spectrum, |b, part| b.move_axis(part, last, axis))?;
    }
    Ok(z)
}

/// The first `bins` of the transform along the last axis. It splits a length of `outer * inner` as Cooley and Tukey do.
fn transform(b: &mut Builder, real: Value, imaginary: Option<Value>, bins: usize, inverse: bool) -> Result<Pair> {
    let (shape, last) = (b.shape(real).clone(), last_axis(b, real)?);
    let (len, signals) = (lower::size(b, real, last)?, product(&shape[..last]));
    ensure!(len > 0, InvalidModel, "the signal is empty");
    let (turn, scale) = if inverse { (TAU, 1.0 / len as f64) } else { (-TAU, 1.0) };
    let inner = (1..=len.isqrt()).rev().find(|factor| len % factor == 0).filter(|_| len > MAX_DIRECT).unwrap_or(1);
    let outer = len / inner;

    // Rows of the samples that lie `inner` apart.
    let regroup = |b: &mut Builder, x: Value, [rows, columns]: [usize; 2]| {
        let x = b.reshape(x, &[signals, Dim::Fixed(rows), Dim::Fixed(columns)])?;
        b.transpose(x, &[0, 2, 1])
    };
    let (real, imaginary) = (regroup(b, real, [outer, inner])?, imaginary.map(|x| regroup(b, x, [outer, inner])));
    let first = roots(b, [outer, outer.min(bins)], outer, turn, scale)?;
    let mut z = match imaginary.transpose()? {
        Some(imaginary) => complex::product(b, [real, imaginary], first, Builder::matmul)?,
        None => both(b, first, |b, part| b.matmul(real, part))?,
    };
    if inner > 1 {
        let (twiddles, second) =
            (roots(b, [inner, outer], len, turn, 1.0)?, roots(b, [inner, bins.div_ceil(outer)], inner, turn, 1.0)?);
        z = complex::product(b, z, twiddles, |b, x, y| b.mul(x, y))?;
        z = both(b, z, |b, part| b.transpose(part, &[0, 2, 1]))?;
        z = complex::product(b, z, second, Builder::matmul)?;
        z = both(b, z, |b, part| b.transpose(part, &[0, 2, 1]))?;
    }
    both(b, z, |b, part| {
        let flat = b.reshape(part, &shape.with(last, product(&b.shape(part)[1..])))?;
        b.slice(flat, last, 0, bins)
    })
}

/// The matrix of `scale * exp(i * turn * row * column / period)`.
fn roots(b: &mut Builder, dims: [usize; 2], period: usize, turn: f64, scale: f64) -> Result<Pair> {
    let angles =
        (0..table_len(&dims)?).map(|at| turn * (at / dims[1] * (at % dims[1]) % period) as f64 / period as f64);
    let part =
        |wave: fn(f64) -> f64| Tensor::from_f64s(DType::F32, &dims, angles.clone().map(|angle| scale * wave(angle)));
    Ok([part(libm::cos), part(libm::sin)].map(|tensor| b.constant(tensor)))
}
