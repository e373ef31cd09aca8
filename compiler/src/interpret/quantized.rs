//! Ops on quantized values. Layers follow LiteRT's integer arithmetic. Every other op is computed on the reals that its
//! operands stand for and rounded once, which LiteRT's kernels approximate to within a step.

use super::{
    Few,
    elementwise::{bounded, from_floats, reals},
    image::{Grid, resize},
    layers, plain,
    reduce::integer_range,
    walk::{count, for_rows, vectorised},
};
use crate::{
    Result,
    ir::{DType, Dims, Element, Granularity, Interpolation, Op, Quant, Rounding, Tensor, Type},
};

pub(super) fn evaluate(
    op: &Op,
    operands: &[&Tensor],
    types: &[&Type],
    results: &[&Type],
    dims: &[Dims],
) -> Result<Vec<Tensor>> {
    if let Some(layer) = IntegerLayer::of(op, types, results[0]) {
        return Ok(vec![layer.run(operands, &dims[0])?]);
    }
    let mut operands: Few<Tensor> = operands.iter().zip(types).map(|(x, ty)| dequantize(x, &ty.element)).collect();
    if layers::is_layer(op) && types[0].dtype() == DType::F32 && types[1].quant().is_some() {
        operands[0] = quantized_on_the_fly(op, &operands[0]);
    }
    let reals = match *op {
        Op::Resize { mode: mode @ Interpolation::Bilinear, align_corners, half_pixel, .. } => {
            vec![resize(&operands[0], mode, Grid { align_corners, half_pixel, is_fixed_point: true }, &dims[0])?]
        }
        _ => plain(op, &operands.iter().collect::<Few<_>>(), dims)?,
    };
    Ok(reals.iter().zip(results).map(|(x, ty)| quantize(x, &ty.element)).collect())
}

/// The float32 values that a quantized tensor stands for. A plain tensor stays as it is.
pub(crate) fn dequantize(x: &Tensor, element: &Element) -> Tensor {
    let Some(quant) = &element.quant else { return x.clone() };
    Tensor::new(x.dims(), rescaled(x, quant, |x, scale, zero| (x - zero) * scale))
}

/// The nearest values of a quantized element type. For a plain type, the tensor stays as it is.
pub(crate) fn quantize(x: &Tensor, element: &Element) -> Tensor {
    let Some(quant) = &element.quant else { return x.clone() };
    let (min, max) = integer_range(element.dtype);
    let bounds = (min as f32, max as f32);
    from_floats(
        element.dtype,
        x.dims(),
        rescaled(x, quant, |x, scale, zero| bounded((x / scale).round() + zero, bounds)),
    )
}

pub(super) fn fake(x: &Tensor, quant: &Quant, (min, max): (i32, i32), rounding: Rounding) -> Tensor {
    let snapped = rescaled(x, quant, |x, scale, zero| {
        let steps = match rounding {
            Rounding::ToEven => (x / scale).round_ties_even(),
            Rounding::Up => (x / scale + 0.5).floor(),
            Rounding::AwayFromZero => (x / scale).round(),
        };
        (bounded(steps + zero, (min as f32, max as f32)) - zero) * scale
    });
    from_floats(x.dtype(), x.dims(), snapped)
}

/// Maps each element by `f(element, its scale, its zero point)`.
fn rescaled(x: &Tensor, quant: &Quant, f: impl Fn(f32, f32, f32) -> f32 + Sync) -> Vec<f32> {
    let run = match quant.granularity {
        Granularity::Tensor => x.len(),
        Granularity::Axis(axis) => count(&x.dims()[axis + 1..]),
        Granularity::Block(size) => size,
    };
    let mut values = reals(x).into_owned();
    for_rows(&mut values, 1, &|mut at, mut rest| {
        vectorised(
            #[inline(always)]
            || {
                while !rest.is_empty() {
                    let (group, len) = (at / run % quant.scales.len(), rest.len().min(run - at % run));
                    let (scale, zero) = (quant.scales[group], quant.zero_points[group] as f32);
                    for x in rest.split_off_mut(..len).unwrap_or_default() {
                        *x = f(*x, scale, zero);
                    }
                    at += len;
                }
            },
        )
    });
    values
}

/// What a layer with integer weights makes of a float input: the runtime gives each row, or each image, an int8 range.
fn quantized_on_the_fly(op: &Op, x: &Tensor) -> Tensor {
    let group = match op {
        Op::FullyConnected { .. } | Op::MatMul { .. } => x.dims()[x.rank() - 1],
        _ => count(&x.dims()[1..]),
    };
    let range = |values: &[f32]| {
        let (min, max) = values.iter().fold((0f32, 0f32), |(min, max), &x| (min.min(x), max.max(x)));
        let scale = ((max - min) / 255.0).max(f32::MIN_POSITIVE);
        (scale, (-128.0 - min / scale).round() as i32)
    };
    let (scales, zero_points) = reals(x).chunks(group.max(1)).map(range).unzip();
    fake(x, &Quant { scales, zero_points, granularity: Granularity::Block(group) }, (-128, 127), Rounding::AwayFromZero)
}

/// A layer whose input, weights and result are all quantized, with a scale per tensor or per output channel.
struct IntegerLayer<'a> {
    op: &'a Op,
    input: &'a Quant,
    weights: &'a Quant,
    output: &'a Quant,
    dtype: DType,
}

impl<'a> IntegerLayer<'a> {
    fn of(op: &'a Op, types: &[&'a Type], result: &'a Type) -> Option<Self> {
        let (input, weights, output) = (types[0].quant()?, types.get(1)?.quant()?, result.quant()?);
        let channel_axis = match op {
            Op::Conv { .. } | Op::TransposeConv { .. } | Op::FullyConnected { .. } => Granularity::Axis(0),
            Op::DepthwiseConv { .. } => Granularity::Axis(3),
            Op::MatMul { .. } => Granularity::Tensor,
            _ => return None,
        };
        let fits = [input, output].iter().all(|quant| quant.granularity == Granularity::Tensor)
            && [Granularity::Tensor, channel_axis].contains(&weights.granularity)
            && types[2..].iter().all(|bias| bias.dtype().is_integer());
        fits.then_some(Self { op, input, weights, output, dtype: result.dtype() })
    }

    /// The sums come from the float kernels: exact up to 2²⁴, and beyond that off by far less than a step.
    fn run(&self, operands: &[&Tensor], dims: &[usize]) -> Result<Tensor> {
        let centred = |x: &Tensor, quant: &Quant| match quant.zero_points.iter().all(|&zero| zero == 0) {
            true => x.clone(),
            false => Tensor::new(x.dims(), rescaled(x, quant, |x, _, zero| x - zero)),
        };
        let (x, weights) = (centred(operands[0], self.input), centred(operands[1], self.weights));
        let mut sums = layers::products(self.op, &x, &weights, dims)?;

        let channels = dims[dims.len() - 1];
        // The runtime adds the bias as it is stored, whatever scale it claims.
        let bias = operands.get(2).map_or_else(|| vec![0.0; channels], |bias| bias.to_f64s());
        let (scale, zero) = (self.output.scales[0], self.output.zero_points[0] as f32);
        let ratio = |&weight: &f32| f64::from(self.input.scales[0]) * f64::from(weight) / f64::from(scale);
        let is_wide = self.dtype == DType::I16;
        let ratios = self.weights.scales.iter().cycle().take(channels).map(ratio);
        let (fractions, shifts): (Vec<_>, Vec<_>) = ratios.map(|ratio| fixed_point(ratio, is_wide)).unzip();
        let modulus = 2f64.powi(if is_wide { 64 } else { 32 });
        let ((min, max), (low, high)) = (integer_range(self.dtype), self.op.activation().bounds());
        let bounds = (((low / scale).round() + zero).max(min as f32), ((high / scale).round() + zero).min(max as f32));
        for_rows(&mut sums, channels, &|_, sums| {
            vectorised(
                #[inline(always)]
                || {
                    let (bias, fractions, shifts) = (&bias[..channels], &fractions[..channels], &shifts[..channels]);
                    for row in sums.chunks_exact_mut(channels) {
                        for at in 0..channels {
                            let total = f64::from(row[at]) + bias[at];
                            let wrapped = total - (total * modulus.recip() + 0.5).floor() * modulus;
                            // It rounds twice: the product goes up at a half, and the shift away from zero.
                            let scaled = ((wrapped * fractions[at] + 0.5).floor() * shifts[at]).round();
                            row[at] = bounded(scaled as f32 + zero, bounds);
                        }
                    }
                },
            )
        });
        Ok(from_floats(self.dtype, dims, sums))
    }
}

/// A real as the runtime's integer kernels hold it: a fraction of 31 bits, and a shift to the right. For the 64-bit
/// sums of int16 layers, they keep 15 bits and round once.
fn fixed_point(real: f64, is_wide: bool) -> (f64, f64) {
    let (fraction, exponent) = libm::frexp(if real.is_finite() { real } else { 0.0 });
    let (fraction, exponent) = match (fraction * 2f64.powi(31)).round() as i64 {
        _ if exponent < -31 => (0, 0),
        fraction if fraction == 1 << 31 => (fraction / 2, (exponent + 1).min(30)),
        fraction => (fraction, exponent.min(30)),
    };
    match is_wide {
        true => (libm::ldexp(((fraction + (1 << 15)) >> 16).min(0x7fff) as f64, exponent.min(14) - 15), 1.0),
        false => (libm::ldexp(fraction as f64, exponent.max(0) - 31), libm::ldexp(1.0, exponent.min(0))),
    }
}
