//! Fourier transforms, as products with their matrices, and what goes with them.

use std::f64::consts::TAU;

use itertools::Itertools;

use super::{Rule::*, Rules, shape};
use crate::{
    Result,
    error::ensure,
    import::{
        lower::{
            self, math,
            window::{self, Sliding},
        },
        onnx::node::{Node, at_least, missing},
    },
    ir::{Builder, DType, Dim, Op, Tensor, Unary, Value, product},
};

pub(super) const RULES: Rules = &[
    ("BlackmanWindow", One(|b, n| cosine_window(b, n, &[0.42, -0.5, 0.08]))),
    ("DFT", One(dft)),
    ("HammingWindow", One(|b, n| cosine_window(b, n, &[25.0 / 46.0, -21.0 / 46.0]))),
    ("HannWindow", One(|b, n| cosine_window(b, n, &[0.5, -0.5]))),
    ("MelWeightMatrix", One(mel_weights)),
    ("STFT", One(stft)),
];

fn cosine_window(b: &mut Builder, n: &Node, weights: &[f64]) -> Result<Value> {
    let len = b.reshape(n.input(0)?, &[])?;
    let (len, zero, one) = (b.cast(len, DType::F32)?, b.scalar(DType::F32, 0.0), b.scalar(DType::F32, 1.0));
    let period = if n.flag("periodic", true)? { len } else { b.sub(len, 1.0)? };
    let positions = shape::range_of(b, zero, len, one)?;
    let turns = b.div(positions, period)?;
    let mut window = b.scalar(DType::F32, weights[0]);
    for (harmonic, &weight) in weights.iter().enumerate().skip(1) {
        let angles = b.mul(turns, TAU * harmonic as f64)?;
        let wave = b.unary(Unary::Cos, angles)?;
        let term = math::affine(b, wave, weight, 0.0)?;
        window = b.add(term, window)?;
    }
    b.cast(window, n.dtype("output_datatype")?.unwrap_or(DType::F32))
}

/// A transform of `len` points, from `[inputs, parts]` to `[outputs, parts]`. The parts are real and imaginary.
struct Transform {
    len: usize,
    inputs: [usize; 2],
    outputs: [usize; 2],
    is_inverse: bool,
}

impl Transform {
    /// `[outputs, parts, inputs, parts]`
    fn matrix(&self) -> Result<Tensor> {
        ensure!(matches!(self.inputs[1], 1 | 2), InvalidModel, "the last axis must have 1 or 2 parts");
        let dims = [self.outputs, self.inputs].concat();
        lower::table_len(&dims)?;
        let (len, sign) = (self.len, if self.is_inverse { 1.0 } else { -1.0 });
        let entry = |((output, to), (input, from)): ((usize, usize), (usize, usize))| {
            let (sin, cos) = (sign * TAU * (output * input % len) as f64 / len as f64).sin_cos();
            // In half a spectrum, a bin also stands for its mirror image.
            let copies = if self.outputs[1] == 1 && input > 0 && 2 * input != len { 2.0 } else { 1.0 };
            [[cos, -sin], [sin, cos]][to][from] * if self.is_inverse { copies / len as f64 } else { 1.0 }
        };
        let pairs = |[count, parts]: [usize; 2]| (0..count).cartesian_product(0..parts);
        Ok(Tensor::from_f64s(DType::F32, &dims, pairs(self.outputs).cartesian_product(pairs(self.inputs)).map(entry)))
    }
}

fn dft(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let (rank, is_inverse, is_halved) = (b.rank(x), n.flag("inverse", false)?, n.flag("onesided", false)?);
    let axis = n.int("axis")?.or(n.constant_number(b, 2, "axis")?.map(|axis| axis as i64));
    let axis = lower::axis(axis.unwrap_or(if n.opset() < 20 { 1 } else { -2 }), rank)?;
    ensure!(axis + 1 < rank, InvalidModel, "it can't run along the last axis");
    let (given, parts) = (lower::size(b, x, axis)?, lower::size(b, x, rank - 1)?);
    let natural = if is_inverse && is_halved { 2 * given.saturating_sub(1) } else { given };
    let len = at_least(1, n.constant_number(b, 1, "length")?.map_or(natural as i64, |len| len as i64), "length")?;
    let (used, outputs) = match (is_halved, is_inverse) {
        (true, true) => (given.min(len / 2 + 1), [len, 1]),
        (true, false) => (given.min(len), [len / 2 + 1, 2]),
        (false, _) => (given.min(len), [len, 2]),
    };
    let matrix = Transform { len, inputs: [used, parts], outputs, is_inverse }.matrix()?;
    let matrix = b.constant(matrix.reshaped(&[outputs[0] * outputs[1], used * parts]));
    let x = b.slice(x, axis, 0, used)?;
    let x = b.move_axis(x, axis, rank - 2)?;
    let outer = b.shape(x)[..rank - 2].to_vec();
    let rows = b.reshape(x, &[product(&outer), Dim::Fixed(used * parts)])?;
    let spectra = b.op(Op::MatMul { transpose_a: false, transpose_b: true }, &[rows, matrix])?;
    let spectra = lower::reshape(b, spectra, [&outer, &outputs.map(Dim::Fixed)])?;
    b.move_axis(spectra, rank - 2, axis)
}

/// A strided convolution with the windowed transform.
fn stft(b: &mut Builder, n: &Node) -> Result<Value> {
    let (mut x, taper) = (n.input(0)?, n.optional(2)?);
    if b.rank(x) == 2 {
        x = b.unsqueeze(x, 2)?;
    }
    let step = at_least(1, n.constant_number(b, 1, "step")?.ok_or_else(|| missing("step"))? as i64, "step")?;
    let len = match taper {
        Some(taper) => lower::size(b, taper, 0)? as i64,
        None => n.constant_number(b, 3, "frame length")?.ok_or_else(|| missing("frame length"))? as i64,
    };
    let (len, parts) = (at_least(1, len, "frame length")?, lower::size(b, x, 2)?);
    let bins = if n.flag("onesided", true)? { len / 2 + 1 } else { len };
    let matrix = Transform { len, inputs: [len, parts], outputs: [bins, 2], is_inverse: false }.matrix()?;
    let mut weights = b.constant(matrix.reshaped(&[2 * bins, len, parts]));
    if let Some(taper) = taper {
        let taper = b.unsqueeze(taper, 1)?;
        weights = b.mul(weights, taper)?;
    }
    let frames = window::conv(b, x, weights, None, &Sliding { strides: [step][..].into(), ..Sliding::dense(1) }, 1)?;
    let [batch, count, _] = lower::dims(b, frames)?;
    b.reshape(frames, &[batch, count, Dim::Fixed(bins), Dim::Fixed(2)])
}

fn mel_weights(b: &mut Builder, n: &Node) -> Result<Value> {
    let number = |index, what| n.constant_number(b, index, what)?.ok_or_else(|| missing(what));
    let bands = at_least(1, number(0, "number of bins")? as i64, "number of bins")?;
    let (len, rate) = (at_least(1, number(1, "length")? as i64, "length")?, number(2, "sample rate")?);
    let mel = |hertz: f64| 2595.0 * (1.0 + hertz / 700.0).log10();
    let (low, high) = (mel(number(3, "lower edge")?), mel(number(4, "upper edge")?));
    let edge = |at: usize| {
        let hertz = 700.0 * (10f64.powf((low + at as f64 * (high - low) / (bands + 2) as f64) / 2595.0) - 1.0);
        ((len + 1) as f64 * hertz / rate).floor()
    };
    let dims = [len / 2 + 1, bands];
    lower::table_len(&dims)?;
    let weights = (0..dims[0]).cartesian_product(0..bands).map(|(bin, band)| {
        let (bin, [left, peak, right]) = (bin as f64, [band, band + 1, band + 2].map(edge));
        let foot = if bin < peak { left } else { right };
        if bin == peak { 1.0 } else { (1.0 - (bin - peak).abs() / (foot - peak).abs()).max(0.0) }
    });
    let dtype = n.dtype("output_datatype")?.unwrap_or(DType::F32);
    Ok(b.constant(Tensor::from_f64s(dtype, &dims, weights)))
}
