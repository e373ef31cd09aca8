//! Recognises `softmax(q·k * scale + mask)`, and rids it of the selects that keep accelerators from running it whole.
//! The scale is left to be folded into the layer that makes `q`.

use super::matching::{Matching, broadcasts_into, require, sole_producer};
use crate::ir::{Binary, Builder, Compare, Graph, Node, Op, Rewrite, Value, replace};

/// A score added to this vanishes in rounding, so adding it is the same as selecting it.
const ABSORBS_ANY_SCORE: f64 = -1e30;

pub(super) fn simplify(b: &mut Builder, node: &Node) -> Rewrite {
    require!(!b.is_quantized(node));
    match (&node.op, &node.inputs[..]) {
        (&Op::Softmax { axis }, &[logits]) => mask_by_adding(b, logits, axis),
        (Op::Select, &[is_nan, _, weights]) => drop_nan_guard(b, node, is_nan, weights),
        (Op::Binary(Binary::Mul | Binary::Div, _), &[scores, scale]) => scale_the_queries(b, node, scores, scale),
        _ => Ok(None),
    }
}

/// There are fewer queries than scores, and a layer can often take their scale in.
fn scale_the_queries(b: &mut Builder, node: &Node, scores: Value, scale: Value) -> Rewrite {
    require!(let Some(product @ Node { op: Op::MatMul { .. }, .. }) = sole_producer(b, scores));
    require!(let (Some(scale), &Op::Binary(kind, _)) = (b.as_number(scale, scores), &node.op));
    let size = |value| b.ty(value).nominal_bytes();
    require!(
        node.op == Op::binary(kind) && b.is_f32(scores) && scale.is_normal() && size(product.inputs[0]) <= size(scores)
    );
    let queries = b.binary(kind, product.inputs[0], scale)?;
    b.set_name(product.name);
    replace(b.op(product.op, &[queries, product.inputs[1]])?)
}

fn mask_by_adding(b: &mut Builder, logits: Value, axis: usize) -> Rewrite {
    require!(let Some(Node { op: Op::Select, inputs, .. }) = sole_producer(b, logits));
    let blocks =
        |&side: &usize| b.as_splat(inputs[side]).is_some_and(|fill| fill.is_finite() && fill <= ABSORBS_ANY_SCORE);
    require!(let Some(blocked) = [1, 2].into_iter().find(blocks));
    let scores = inputs[3 - blocked];
    require!(is_scores(b, scores) && broadcasts_into(b.shape(logits), b.shape(scores)));
    let mut operands = inputs;
    operands[3 - blocked] = b.scalar(b.dtype(scores), 0.0);
    let mask = b.op(Op::Select, &operands)?;
    let logits = b.add(scores, mask)?;
    replace(b.op(Op::Softmax { axis }, &[logits])?)
}

/// PyTorch replaces the NaNs that a wholly masked row would give. They can't arise if each row has a finite logit.
fn drop_nan_guard(b: &mut Builder, node: &Node, is_nan: Value, weights: Value) -> Rewrite {
    require!(let Some(test @ Node { op: Op::Compare(Compare::NotEqual), .. }) = b.producer(is_nan));
    require!(let Some(Node { op: Op::Softmax { axis }, inputs, .. }) = b.producer(weights));
    require!(
        test.inputs[..] == [weights, weights] && b.ty(weights) == b.ty(node.outputs[0]) && axis + 1 == b.rank(weights)
    );
    let masked =
        b.as_either(Binary::Add, inputs[0]).any(|[scores, mask]| is_scores(b, scores) && leaves_each_row(b, mask));
    require!(masked || is_scores(b, inputs[0]));
    replace(weights)
}

/// A product of queries and keys, perhaps scaled, and so finite.
fn is_scores(g: &Graph, value: Value) -> bool {
    let scaled = g.as_binary(Binary::Mul, value).or(g.as_binary(Binary::Div, value));
    let product = scaled.filter(|&[_, scale]| g.as_splat(scale).is_some_and(f64::is_normal)).map_or(value, |[x, _]| x);
    matches!(g.plain_producer(product), Some(Node { op: Op::MatMul { .. }, .. })) && g.is_f32(value)
}

fn leaves_each_row(g: &Graph, mask: Value) -> bool {
    match g.plain_producer(mask) {
        Some(Node { op: Op::Constant(mask), .. }) => {
            let (values, len) = (mask.values::<f32>(), mask.dims().last().map_or(1, |&len| len.max(1)));
            values.iter().all(|&value| value < f32::INFINITY)
                && values.chunks(len).all(|row| row.iter().any(|v| v.is_finite()))
        }
        Some(Node { op: Op::Select, inputs, .. }) => {
            inputs[1..].iter().all(|&side| g.as_splat(side).is_some_and(f64::is_finite))
        }
        _ => false,
    }
}
