//! Other ways to compute an op, for processors that lack it. Each keeps the results, but for float rounding.

mod rank;

use std::f64::consts::FRAC_2_PI;

use itertools::Itertools;

pub(super) use self::rank::FITTED_RANK;
use super::profile::Rewrite;
use crate::{
    Result,
    ir::{self, Binary, Builder, DType, Node, Op, Reduce, Unary, Value, Values, Window, replace},
};

/// No rewrite turns one op into more parts than this.
const MAX_PARTS: usize = 64;

/// TFLite Micro concatenates at most this many tensors at once.
const MAX_CONCATENATED: usize = 10;

impl Rewrite {
    /// It is worth costing even where the processor takes the op as it is.
    pub(super) fn may_be_faster(self) -> bool {
        matches!(self, Self::FullyConnectedToConv | Self::SplitToSlices | Self::ExpandSquaredDifference)
    }

    pub(super) fn apply(self, b: &mut Builder, node: &Node) -> ir::Rewrite {
        let (Some(&x), Some(&y)) = (node.inputs.first(), node.outputs.first()) else { return Ok(None) };
        if !node.inputs.iter().chain(&node.outputs).all(|&value| b.shape(value).is_fixed()) {
            return Ok(None);
        }
        let is_float = b.dtype(x) == DType::F32 && !b.is_quantized(node);
        match (self, &node.op) {
            (Self::FitRank, _) => rank::fit(b, node),
            (Self::SplitToSlices, Op::Split { axis, sizes }) => {
                let starts = sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size)));
                starts.zip(sizes).map(|(start, &size)| b.slice(x, *axis, start, size)).collect::<Result<_>>().map(Some)
            }
            (Self::ExpandSquaredDifference, Op::Binary(Binary::SquaredDifference, _)) if !b.is_quantized(node) => {
                let difference = b.sub(x, node.inputs[1])?;
                replace(b.mul(difference, difference)?)
            }
            (Self::FullyConnectedToConv, Op::FullyConnected { .. }) => fully_connected_to_conv(b, node),
            (Self::ExpandClamp, &Op::Clamp { min, max }) if is_float && min.is_finite() && max.is_finite() => {
                let raised = b.max(x, f64::from(min))?;
                replace(b.min(raised, f64::from(max))?)
            }
            (Self::ExpandGelu, &Op::Unary(kind @ (Unary::Gelu | Unary::GeluTanh))) if is_float => gelu(b, x, kind),
            (Self::ExpandPower, Op::Binary(Binary::Pow, _)) if is_float && b.shape(x) == b.shape(y) => {
                power(b, x, node.inputs[1])
            }
            (Self::FlattenGather, &Op::Gather { axis, batch_dims: 0 }) if b.rank(node.inputs[1]) != 1 => {
                let count = b.shape(node.inputs[1]).elements();
                let indices = b.reshape(node.inputs[1], &[count])?;
                let rows = b.gather(x, indices, axis)?;
                reshaped_like(b, rows, y)
            }
            (Self::GatherToSlices, &Op::Gather { axis, batch_dims: 0 }) => gather_to_slices(b, node, axis),
            (Self::BroadcastToTile, Op::Broadcast(shape)) => {
                let x = b.with_rank(x, shape.rank())?;
                let repeats =
                    shape.nominal().iter().zip(b.shape(x).nominal()).map(|(to, from)| to / from.max(1)).collect();
                replace(b.op(Op::Tile(repeats), &[x])?)
            }
            (Self::BroadcastOperands, Op::Select) => select_of_one_shape(b, node),
            (Self::TileToConcat, Op::Tile(repeats)) if repeats.iter().all(|count| (1..=MAX_PARTS).contains(count)) => {
                let mut axes = repeats.iter().enumerate();
                replace(axes.try_fold(x, |tiled, (axis, &count)| concat(b, &vec![tiled; count], axis))?)
            }
            (Self::ExpandLogSoftmax, &Op::LogSoftmax { axis }) if is_float => {
                let largest = b.reduce(Reduce::Max, x, &[axis], true)?;
                let shifted = b.sub(x, largest)?;
                let powers = b.unary(Unary::Exp, shifted)?;
                let sum = b.reduce(Reduce::Sum, powers, &[axis], true)?;
                let logarithm = b.unary(Unary::Log, sum)?;
                replace(b.sub(shifted, logarithm)?)
            }
            (Self::UnfuseActivation, op) if op.activation() != ir::Activation::None => {
                let Some(plain) = op.with_activation(ir::Activation::None) else { return Ok(None) };
                let ((min, max), unclamped) = (op.activation().bounds(), variant(b, node, plain, &node.inputs)?);
                variant(b, node, Op::Clamp { min, max }, &unclamped).map(Some)
            }
            (Self::SplitConcat, &Op::Concat { axis }) if node.inputs.len() > MAX_CONCATENATED => {
                replace(concat(b, &node.inputs, axis)?)
            }
            _ => Ok(None),
        }
    }
}

/// Rewrites leave reshapes back to back.
pub(super) fn merge_reshapes(b: &mut Builder, node: &Node) -> ir::Rewrite {
    let is_plain_reshape = |node: &Node| matches!(&node.op, Op::Reshape(shape) if shape.is_fixed());
    match node.inputs.first().and_then(|&x| b.producer(x)) {
        Some(before) if is_plain_reshape(node) && is_plain_reshape(before) => {
            let source = before.inputs[0];
            let keeps_type = b.ty(source).element == b.ty(node.outputs[0]).element;
            if keeps_type { reshaped_like(b, source, node.outputs[0]) } else { Ok(None) }
        }
        _ => Ok(None),
    }
}

fn reshaped_like(b: &mut Builder, x: Value, like: Value) -> ir::Rewrite {
    let shape = b.shape(like).clone();
    replace(b.reshape(x, &shape)?)
}

/// Adds a variant of a node, whose results keep their element type.
fn variant(b: &mut Builder, node: &Node, op: Op, inputs: &[Value]) -> Result<Values> {
    let element = b.ty(node.outputs[0]).element.clone();
    if element.quant.is_some() && node.outputs.len() == 1 {
        return Ok([b.op_as(op, inputs, element)?].into_iter().collect());
    }
    b.op_many(op, inputs)
}

fn concat(b: &mut Builder, parts: &[Value], axis: usize) -> Result<Value> {
    match parts {
        &[only] => Ok(only),
        _ if parts.len() <= MAX_CONCATENATED => b.concat(parts, axis),
        _ => {
            let groups = parts.chunks(MAX_CONCATENATED).map(|group| concat(b, group, axis));
            let groups = groups.collect::<Result<Vec<_>>>()?;
            concat(b, &groups, axis)
        }
    }
}

fn fully_connected_to_conv(b: &mut Builder, node: &Node) -> ir::Rewrite {
    let (Op::FullyConnected { activation }, Some(weights)) = (&node.op, b.as_constant(node.inputs[1])) else {
        return Ok(None);
    };
    let element = b.ty(node.inputs[1]).element.clone();
    // Only these two have the same arithmetic as a convolution.
    if !matches!((b.dtype(node.inputs[0]), element.dtype), (DType::F32, DType::F32) | (DType::I8, DType::I8)) {
        return Ok(None);
    }
    let (&[outputs, depth], Some(&bias)) = (weights.dims(), node.inputs.get(2)) else { return Ok(None) };
    let rows = b.shape(node.inputs[0]).elements().nominal() / depth.max(1);
    let kernel = b.op_as(Op::Constant(weights.reshaped(&[outputs, 1, 1, depth])), &[], element)?;
    let image = b.reshape_fixed(node.inputs[0], &[1, 1, rows, depth])?;
    let conv = Op::Conv { window: Window::default(), groups: 1, activation: *activation };
    let result = variant(b, node, conv, &[image, kernel, bias])?[0];
    reshaped_like(b, result, node.outputs[0])
}

/// `x / 2 · (1 + tanh(x · p(x²)))`. For exact GELU, `p` is a fit to `atanh(erf(x / √2)) / x`, good to 4e-6.
fn gelu(b: &mut Builder, x: Value, kind: Unary) -> ir::Rewrite {
    const EXACT: [f64; 5] = [1.11908875e-6, -3.05811173e-5, -1.24861093e-4, 0.0364687902, 0.797828136];
    let slope = FRAC_2_PI.sqrt();
    let coefficients: &[f64] = if kind == Unary::Gelu { &EXACT } else { &[0.044715 * slope, slope] };
    // Beyond this the tanh is ±1 in float32, and the polynomial would only spoil a quantized range.
    let bounded = b.max(x, -5.5)?;
    let bounded = b.min(bounded, 5.5)?;
    let square = b.mul(bounded, bounded)?;
    let mut polynomial = b.scalar(DType::F32, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        polynomial = b.mul(square, polynomial)?;
        polynomial = b.add(polynomial, coefficient)?;
    }
    let argument = b.mul(bounded, polynomial)?;
    let tanh = b.unary(Unary::Tanh, argument)?;
    let gate = b.mul(tanh, 0.5)?;
    let gate = b.add(gate, 0.5)?;
    replace(b.mul(x, gate)?)
}

fn power(b: &mut Builder, x: Value, exponent: Value) -> ir::Rewrite {
    match b.as_splat(exponent) {
        Some(0.5) => replace(b.unary(Unary::Sqrt, x)?),
        Some(-0.5) => replace(b.unary(Unary::Rsqrt, x)?),
        Some(whole @ 2.0..=8.0) if whole.fract() == 0.0 => {
            replace((1..whole as usize).try_fold(x, |product, _| b.mul(product, x))?)
        }
        _ => Ok(None),
    }
}

/// Constant indices that form a few runs.
fn gather_to_slices(b: &mut Builder, node: &Node, axis: usize) -> ir::Rewrite {
    let (x, size) = (node.inputs[0], b.shape(node.inputs[0])[axis].nominal());
    let in_range = |index: i64| usize::try_from(index).ok().filter(|&index| index < size);
    let indices =
        b.constant_ints(node.inputs[1]).and_then(|all| all.into_iter().map(in_range).collect::<Option<Vec<_>>>());
    let runs = indices.into_iter().flatten().map(|index| (index, 1));
    let runs = runs.coalesce(|a, b| if a.0 + a.1 == b.0 { Ok((a.0, a.1 + b.1)) } else { Err((a, b)) }).collect_vec();
    if !(1..=MAX_CONCATENATED).contains(&runs.len()) {
        return Ok(None);
    }
    let parts = runs.into_iter().map(|(start, len)| b.slice(x, axis, start, len)).collect::<Result<Vec<_>>>()?;
    let joined = concat(b, &parts, axis)?;
    reshaped_like(b, joined, node.outputs[0])
}

fn select_of_one_shape(b: &mut Builder, node: &Node) -> ir::Rewrite {
    let shape = b.shape(node.outputs[0]).clone();
    let operand = |&x: &Value| match b.as_constant(x) {
        Some(tensor) if tensor.len() == 1 => b.reshape(x, &[]),
        _ => b.broadcast(x, &shape),
    };
    let operands = node.inputs.iter().map(operand).collect::<Result<Values>>()?;
    if operands == node.inputs { Ok(None) } else { variant(b, node, Op::Select, &operands).map(Some) }
}
