//! Brings a graph into the form that the plan reads: float values, with trained ranges as `FakeQuant` nodes, and
//! arithmetic that has integer kernels.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    Job,
    grid::limits,
    plan::{Role, floats, has_floats, role},
    refuse_floats,
};
use crate::{
    Result,
    interpret::dequantize,
    ir::{
        Activation, Binary, Builder, DType, Graph, Node, Op, Rewrite, Rounding, Tensor, Unary, Value, Values, replace,
    },
};

/// As good as minus infinity to a softmax, and small enough for the scores that it is added to to survive.
const MASKED: f32 = -1000.0;

/// The compiler can't see into these, so their operands and results keep their types.
fn is_sealed(op: &Op) -> bool {
    op.bodies().next().is_some()
        || matches!(op, Op::Opaque(_) | Op::ReadVariable(..) | Op::WriteVariable(_) | Op::Cast(_))
}

/// Replaces quantized values with the reals that they stand for. The graph's interface stays as it is.
pub(super) fn without_quantized_types(graph: Graph) -> Result<Graph> {
    if graph.values().all(|value| graph.ty(value).quant().is_none()) {
        return Ok(graph);
    }
    let (mut b, mut copies) = (Builder::new(), FxHashMap::default());
    for &input in graph.inputs() {
        copies.insert(input, b.input(graph.ty(input).clone())?);
    }
    let as_typed = |b: &mut Builder, value: Value, copy: Value| match &graph.ty(value).element {
        element if b.ty(copy).element == *element => Ok(copy),
        element => b.op_as(Op::Quantize, &[copy], element.clone()),
    };
    let as_real = |b: &mut Builder, copy: Value| match (b.ty(copy).quant(), b.as_constant(copy)) {
        (None, _) => Ok(copy),
        (Some(_), Some(constant)) => Ok(b.constant(dequantize(constant, &b.ty(copy).element))),
        (Some(_), None) => b.op(Op::Dequantize, &[copy]),
    };
    for node in graph.nodes() {
        b.set_name(node.name.clone());
        let results: Values = if node.inputs.is_empty() || is_sealed(&node.op) || !graph.is_quantized(node) {
            let inputs: Values =
                node.inputs.iter().map(|input| as_typed(&mut b, *input, copies[input])).try_collect()?;
            b.copy(&graph, node, &inputs)?
        } else {
            let inputs: Values = node.inputs.iter().map(|input| as_real(&mut b, copies[input])).try_collect()?;
            let converts = matches!(node.op, Op::Quantize | Op::Dequantize);
            let results = if converts { inputs } else { b.op_many(node.op.clone(), &inputs)? };
            let rounded = |(real, &old): (Value, &Value)| match graph.ty(old).element.quant.clone() {
                Some(quant) if !node.op.only_moves_data() => {
                    let (min, max) = limits(graph.dtype(old));
                    b.op(Op::FakeQuant { quant, min, max, rounding: Rounding::AwayFromZero }, &[real])
                }
                _ => Ok(real),
            };
            results.into_iter().zip(&node.outputs).map(rounded).try_collect()?
        };
        copies.extend(node.outputs.iter().copied().zip(results));
    }
    let outputs: Vec<Value> =
        graph.outputs().iter().map(|output| as_typed(&mut b, *output, copies[output])).try_collect()?;
    Ok(b.finish(&outputs))
}

pub(super) fn for_integer_kernels(job: &Job, graph: Graph) -> Result<Graph> {
    let graph = with_finite_masks(graph)?;
    let graph =
        graph.rewrite(
            |b, node| if job.keeps_float(node) { Ok(None) } else { simpler_arithmetic(b, node, job.activations) },
        )?;
    let is_float_only = |node: &&Node| {
        let needs_floats =
            is_sealed(&node.op) || matches!(node.op, Op::Range | Op::NonMaxSuppression { .. } | Op::Conv3d { .. });
        let in_bodies = node.op.bodies().any(|body| body.values().any(|value| body.dtype(value) == DType::F32));
        needs_floats
            && node.op != Op::Cast(DType::F32)
            && (in_bodies || has_floats(&graph, node))
            && !job.keeps_float(node)
    };
    refuse_floats(graph.nodes().filter(is_float_only), job.activations)?;
    Ok(graph)
}

fn simpler_arithmetic(b: &mut Builder, node: &Node, activations: DType) -> Rewrite {
    let Some(&x) = node.inputs.first().filter(|_| floats(b, &node.outputs).next().is_some()) else { return Ok(None) };
    let is_wide = activations == DType::I16;
    replace(match (&node.op, &node.inputs[1..]) {
        (Op::Cast(_), _) if b.dtype(x) == DType::Bool => {
            let one = b.scalar(DType::F32, 1.0);
            b.select(x, one, 0.0)?
        }
        (Op::Unary(Unary::Square), _) => b.mul(x, x)?,
        (Op::Unary(Unary::Neg), _) => b.mul(x, -1.0)?,
        (Op::Unary(Unary::HardSwish), _) if is_wide => {
            let three = b.scalar(DType::F32, 3.0);
            let ramp = b.op(Op::Binary(Binary::Add, Activation::Relu6), &[x, three])?;
            let gate = b.mul(ramp, 1.0 / 6.0)?;
            b.mul(x, gate)?
        }
        (&Op::Binary(Binary::Div, activation), &[divisor]) if b.as_splat(x).is_none() => {
            let reciprocal = match b.producer(divisor) {
                Some(Node { op: Op::Unary(Unary::Sqrt), inputs, .. }) => b.unary(Unary::Rsqrt, inputs[0])?,
                _ => {
                    let one = b.scalar(DType::F32, 1.0);
                    b.div(one, divisor)?
                }
            };
            b.op(Op::Binary(Binary::Mul, activation), &[x, reciprocal])?
        }
        (Op::Binary(Binary::SquaredDifference, _), &[y]) if is_wide => {
            let difference = b.sub(x, y)?;
            b.mul(difference, difference)?
        }
        (Op::Binary(Binary::PRelu, _), &[slope]) if is_wide => {
            let (above, below) = (b.max(x, 0.0)?, b.min(x, 0.0)?);
            let sloped = b.mul(below, slope)?;
            b.add(above, sloped)?
        }
        _ => return Ok(None),
    })
}

/// An attention mask adds a number such as -1e9 to scores, which would leave no step of the grid for the scores.
fn with_finite_masks(graph: Graph) -> Result<Graph> {
    let mut only_scores = vec![true; graph.value_count()];
    graph.outputs().iter().for_each(|output| only_scores[output.index()] = false);
    for node in graph.nodes().rev() {
        let passes_on = role(node) != Role::Computes || matches!(node.op, Op::Binary(Binary::Add | Binary::Mul, _));
        let scores =
            matches!(node.op, Op::Softmax { .. }) || passes_on && node.outputs.iter().all(|it| only_scores[it.index()]);
        node.inputs.iter().for_each(|input| only_scores[input.index()] &= scores);
    }
    // Real scores are never this low, and masks never higher.
    let is_masking = |&value: &f32| value <= -9999.0;
    let masks = graph.values().filter(|&value| only_scores[value.index()] && graph.dtype(value) == DType::F32);
    let masks = masks.filter_map(|value| Some((value, graph.as_constant(value)?)));
    let masks: FxHashMap<Value, &Tensor> = masks.filter(|(_, mask)| mask.values().iter().any(is_masking)).collect();
    if masks.is_empty() {
        return Ok(graph);
    }
    copy_with(&graph, |b, node, inputs| {
        for (input, mask) in
            inputs.iter_mut().zip(&node.inputs).filter_map(|(input, old)| Some((input, masks.get(old)?)))
        {
            let finite = mask.values().iter().map(|value| if is_masking(value) { MASKED } else { *value }).collect();
            *input = b.constant(Tensor::new(mask.dims(), finite));
        }
    })
}

/// A copy of the graph, in which `change` may give each node other operands. Unlike a rewrite, it sees the old values.
pub(super) fn copy_with(graph: &Graph, change: impl Fn(&mut Builder, &Node, &mut Values)) -> Result<Graph> {
    let (mut b, mut copies) = (Builder::new(), FxHashMap::default());
    for &input in graph.inputs() {
        copies.insert(input, b.input(graph.ty(input).clone())?);
    }
    for node in graph.nodes() {
        let mut inputs = node.inputs.iter().map(|input| copies[input]).collect();
        b.set_name(node.name.clone());
        change(&mut b, node, &mut inputs);
        copies.extend(node.outputs.iter().copied().zip(b.copy(graph, node, &inputs)?));
    }
    Ok(b.finish(&graph.outputs().iter().map(|output| copies[output]).collect_vec()))
}
