//! Forms that a delegate accepts and then computes wrongly, and other spellings of them that it gets right.
//!
//! `tests/reference/test_gpu.py` runs each on LiteRT's GPU accelerator.

use super::{FITTED_RANK, MAX_EVALUATED_BYTES, concat, power, rank, reshaped_like, restored, tile, variant};
use crate::{
    Result,
    device::{profile::Fault, work::is_constant},
    ir::{Activation, Binary, Builder, DType, Dim, Graph, Node, Op, PadMode, Rewrite, Tensor, Value, Values, replace},
};

impl Fault {
    pub(crate) fn affects(self, graph: &Graph, node: &Node) -> bool {
        let (Some(&x), Some(&y)) = (node.inputs.first(), node.outputs.first()) else { return false };
        let batch = |value: Value| graph.shape(value).first().map_or(1, |size| size.nominal());
        let is_whole = |value: Value| !graph.dtype(value).is_float() && graph.ty(value).quant().is_none();
        let pad = graph.producer(x).filter(|before| matches!(before.op, Op::Pad { mode: PadMode::Constant, .. }));
        match (self, &node.op) {
            (Self::BatchedConstant, op) if op.is_elementwise() && batch(y) > 1 => {
                let spans_batch = |&input: &Value| graph.rank(input) == graph.rank(y) && batch(input) > 1;
                let (constant, computed): (Values, Values) =
                    node.inputs.iter().copied().filter(spans_batch).partition(|&input| is_constant(graph, input));
                !constant.is_empty() && (graph.rank(y) < 4 || computed.is_empty())
            }
            (Self::VectorSoftmax, Op::Softmax { .. }) => graph.rank(x) == 1,
            // Channels are stored in fours, and the zeros that fill the last four take part.
            (Self::ArgMaxOfChannels, &Op::ArgReduce { axis, .. }) => {
                axis + 1 == graph.rank(x) && !graph.shape(x)[axis].nominal().is_multiple_of(4)
            }
            (Self::IntegerVector, Op::Binary(..) | Op::Compare(_)) if is_whole(x) => {
                let mut constants = node.inputs.iter().filter_map(|&input| graph.as_constant(input));
                constants.any(|constant| constant.rank() == 1 && constant.len() > 1)
            }
            (Self::IntegerPad, Op::Pad { mode: PadMode::Constant, .. }) => is_whole(x),
            (Self::PadOutsideImage, Op::Pad { amounts, .. }) => amounts.len() != 4 || amounts[0] != [0, 0],
            // The delegate takes such a pad for the window's own, whatever it fills with.
            (Self::PadBeforeWindow, Op::Pool { .. }) => pad.is_some(),
            (
                Self::PadBeforeWindow,
                Op::Conv { .. } | Op::DepthwiseConv { .. } | Op::FullyConnected { .. } | Op::MatMul { .. },
            ) => pad.is_some_and(|pad| pad.inputs.len() > 1),
            (Self::RepeatedFactor, Op::MatMul { .. }) => node.inputs[1] == x,
            (Self::SteepLeakyRelu, Op::LeakyRelu { alpha }) => !(0.0..=1.0).contains(alpha),
            (Self::NegativeBase, Op::Binary(Binary::Pow, _)) => {
                let all = |value, test: fn(f64) -> bool| {
                    graph.as_constant(value).is_some_and(|tensor| tensor.to_f64s().into_iter().all(test))
                };
                !all(x, |base| base >= 0.0) && !all(node.inputs[1], |exponent| exponent.fract() != 0.0)
            }
            (Self::TopK, Op::TopK { .. }) => graph.rank(x) <= FITTED_RANK,
            (Self::CumSum, Op::CumSum { .. }) => true,
            _ => false,
        }
    }

    pub(crate) fn avoid(self, b: &mut Builder, node: &Node) -> Rewrite {
        if !self.affects(b, node) || !node.inputs.iter().all(|&input| b.shape(input).is_fixed()) {
            return Ok(None);
        }
        let (x, y) = (node.inputs[0], node.outputs[0]);
        let is_float = b.dtype(x) == DType::F32 && !b.is_quantized(node);
        match (self, &node.op) {
            (Self::BatchedConstant, _) if b.rank(y) == 4 => with_whole_batch(b, node),
            (Self::BatchedConstant | Self::VectorSoftmax | Self::PadOutsideImage, _) => rank::restate(b, node),
            (_, &Op::ArgReduce { kind, axis, dtype }) => {
                let columns = rank::around(b, x, &b.shape(x).nominal(), axis, rank::centred)?;
                let places = b.op(Op::ArgReduce { kind, axis: 2, dtype }, &[columns])?;
                reshaped_like(b, places, y)
            }
            (Self::IntegerVector, _) if !b.is_quantized(node) => {
                let rank = b.rank(y).max(2);
                let lifted = |&x: &Value| if b.rank(x) == 1 { b.with_rank(x, rank) } else { Ok(x) };
                let operands = node.inputs.iter().map(lifted).collect::<Result<Values>>()?;
                let result = b.op(node.op.clone(), &operands)?;
                reshaped_like(b, result, y)
            }
            (Self::IntegerPad, Op::Pad { amounts, .. }) if b.ty(y).nominal_bytes() <= MAX_EVALUATED_BYTES => {
                pad_by_concatenating(b, node, amounts)
            }
            (Self::PadBeforeWindow | Self::RepeatedFactor, _) if is_float => {
                let mut operands = node.inputs.clone();
                operands[0] = b.mul(x, 1.0)?;
                variant(b, node, node.op.clone(), &operands).map(Some)
            }
            (_, &Op::LeakyRelu { alpha }) if is_float => replace(b.rectifier(x, f64::from(alpha))?),
            (Self::NegativeBase, Op::Binary(_, Activation::None)) if is_float && b.shape(x) == b.shape(y) => {
                power(b, x, node.inputs[1])
            }
            (Self::TopK, _) => top_k_on_the_host(b, node),
            (_, &Op::CumSum { axis, exclusive, reverse }) if !b.is_quantized(node) => {
                replace(sum_by_doubling(b, x, axis, exclusive, reverse)?)
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn phrase(self) -> &'static str {
        match self {
            Self::BatchedConstant => "a constant operand that varies along the batch",
            Self::VectorSoftmax => "the softmax of a vector",
            Self::ArgMaxOfChannels => "an arg max along the last axis",
            Self::IntegerVector => "a constant operand that is a vector of integers",
            Self::IntegerPad => "a pad of integers",
            Self::PadOutsideImage => "a pad of anything but an image's sides and channels",
            Self::PadBeforeWindow => "a pool of a pad, or a layer on one that isn't zeros",
            Self::RepeatedFactor => "a matrix times itself",
            Self::SteepLeakyRelu => "a leaky ReLU with a slope outside 0 to 1",
            Self::NegativeBase => "a power of a negative number",
            Self::TopK => "a top k",
            Self::CumSum => "a cumulative sum",
        }
    }
}

fn with_whole_batch(b: &mut Builder, node: &Node) -> Rewrite {
    let batch = b.shape(node.outputs[0])[0];
    let widen = |&x: &Value| {
        if is_constant(b, x) {
            return Ok(x);
        }
        let image = b.with_rank(x, 4)?;
        tile(b, image, &b.shape(image).with(0, batch).nominal())
    };
    let operands = node.inputs.iter().map(widen).collect::<Result<Values>>()?;
    variant(b, node, node.op.clone(), &operands).map(Some)
}

fn pad_by_concatenating(b: &mut Builder, node: &Node, amounts: &[[usize; 2]]) -> Rewrite {
    let Some(fill) = node.inputs.get(1).map_or(Some(0.0), |&fill| b.as_splat(fill)) else { return Ok(None) };
    let pad_axis = |x: Value, (axis, amount): (usize, &[usize; 2])| {
        let [before, after] = amount.map(|size| {
            let dims = b.shape(x).with(axis, Dim::Fixed(size)).nominal();
            (size > 0).then(|| b.constant(Tensor::filled(b.dtype(x), &dims, fill)))
        });
        concat(b, &[before, Some(x), after].into_iter().flatten().collect::<Values>(), axis)
    };
    replace(amounts.iter().enumerate().try_fold(node.inputs[0], pad_axis)?)
}

/// No form of it is right, so it gets a rank that the delegate declines.
fn top_k_on_the_host(b: &mut Builder, node: &Node) -> Rewrite {
    let x = b.with_rank(node.inputs[0], FITTED_RANK + 1)?;
    let results = b.op_many(node.op.clone(), &[x])?;
    restored(b, node, &results)
}

/// Each step adds the sums from twice as far back as the last.
fn sum_by_doubling(b: &mut Builder, x: Value, axis: usize, exclusive: bool, reverse: bool) -> Result<Value> {
    let (shape, dims) = (b.shape(x).clone(), b.shape(x).nominal());
    let length = dims[axis];
    let shifted = |b: &mut Builder, x: Value, distance: usize| {
        let (amount, start) = if reverse { ([0, distance], distance) } else { ([distance, 0], 0) };
        let padded = b.pad(x, &[[0, 0], [0, 0], amount, [0, 0]], None)?;
        b.slice(padded, 2, start, length)
    };
    let mut sums = rank::around(b, x, &dims, axis, rank::centred)?;
    if exclusive {
        sums = shifted(b, sums, 1)?;
    }
    for distance in (0..).map(|step| 1 << step).take_while(|&distance| distance < length) {
        let earlier = shifted(b, sums, distance)?;
        sums = b.add(sums, earlier)?;
    }
    b.reshape(sums, &shape)
}
