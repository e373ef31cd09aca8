//! Whether a processor takes an op, and if not, why.

use itertools::Itertools;

use super::{
    profile::{Limit, Processor, Quantity, Rule},
    work::{HYBRID, is_constant, is_hybrid, operator},
};
use crate::{
    ir::{Binary, Graph, Node, Op, PadMode, Span, Value},
    tflite::{operator_name, version_of},
};

impl Processor {
    /// Why it doesn't take the node; `None` if it does.
    pub(crate) fn objection(&self, graph: &Graph, node: &Node) -> Option<String> {
        let (name, op) = (&self.name, operator(graph, node));
        let mut rules = self.takes.iter().filter(|rule| rule.ops.iter().any(|taken| taken == op)).peekable();
        if !self.takes.is_empty() && rules.peek().is_none() {
            return Some(format!("{name} has no {}", operator_name(graph, node)));
        }
        if self.static_shapes && computed(graph, node).any(|value| !graph.shape(value).is_fixed()) {
            return Some(format!("{name} takes only shapes that are fixed"));
        }
        let unmet = self.limits.iter().find_map(|limit| limit.unmet(graph, node)).or_else(|| {
            let unmet: Option<Vec<String>> = rules.map(|rule| rule.unmet(graph, node)).collect();
            unmet?.into_iter().next()
        });
        unmet.map(|condition| format!("{name} takes {op} only {condition}"))
    }

    pub(crate) fn takes(&self, graph: &Graph, node: &Node) -> bool {
        self.objection(graph, node).is_none()
    }
}

impl Rule {
    fn unmet(&self, graph: &Graph, node: &Node) -> Option<String> {
        let mut types = computed(graph, node)
            .map(|value| graph.dtype(value).name())
            .chain(is_hybrid(graph, node).then_some(HYBRID));
        if !self.types.is_empty()
            && let Some(found) = types.find(|found| self.types.iter().all(|allowed| allowed != found))
        {
            return Some(format!("on {}, not {found}", self.types.join(" or ")));
        }
        if !self.data_types.is_empty()
            && let Some(found) = node.inputs.first().map(|&data| graph.dtype(data).name())
            && self.data_types.iter().all(|allowed| allowed != found)
        {
            return Some(format!("on data of {}, not {found}", self.data_types.join(" or ")));
        }
        let violating = |positions: &[u32], constant: bool| {
            let input = |position: u32| node.inputs.get(position as usize);
            positions.iter().copied().find(|&at| input(at).is_some_and(|&x| is_constant(graph, x) != constant))
        };
        violating(&self.constant_inputs, true)
            .map(|position| format!("if input {position} is a constant"))
            .or_else(|| violating(&self.computed_inputs, false).map(|at| format!("if input {at} is not a constant")))
            .or_else(|| self.limits.iter().find_map(|limit| limit.unmet(graph, node)))
    }
}

impl Limit {
    fn unmet(&self, graph: &Graph, node: &Node) -> Option<String> {
        self.of.values(graph, node).into_iter().find_map(|value| {
            let value = value as u64;
            let bound = match (self.min, self.max) {
                (Some(min), _) if value < min => format!("at least {min}"),
                (_, Some(max)) if value > max => format!("at most {max}"),
                _ if !self.one_of.is_empty() && !self.one_of.contains(&value) => self.one_of.iter().join(" or "),
                _ => return None,
            };
            Some(format!("if {} is {bound}, not {value}", self.of.phrase()))
        })
    }
}

impl Quantity {
    fn values(self, graph: &Graph, node: &Node) -> Vec<usize> {
        let dims = |value: Value| graph.shape(value).nominal();
        let (window, kernel) = match &node.op {
            Op::Conv { window, .. } | Op::DepthwiseConv { window, .. } => {
                (Some(window), dims(node.inputs[1])[1..3].to_vec())
            }
            Op::Pool { window, size, .. } => (Some(window), size.to_vec()),
            _ => (None, Vec::new()),
        };
        match (self, &node.op) {
            (Self::Rank, _) => computed(graph, node).map(|value| graph.rank(value)).collect(),
            (Self::Dimension, _) => computed(graph, node).flat_map(dims).collect(),
            (Self::Batch, _) => computed(graph, node).map(dims).filter(|d| d.len() == 4).map(|d| d[0]).collect(),
            (Self::Channels, _) => node.inputs.first().and_then(|&x| dims(x).last().copied()).into_iter().collect(),
            (Self::Stride, Op::TransposeConv { strides, .. }) => strides.to_vec(),
            (Self::Stride, _) => window.iter().flat_map(|window| window.strides).collect(),
            (Self::Dilation, _) => window.iter().flat_map(|window| window.dilations).collect(),
            (Self::Padding, _) => window.iter().flat_map(|window| window.padding).flatten().collect(),
            (Self::KernelSide, _) => kernel,
            (Self::KernelArea, _) => kernel.into_iter().reduce(usize::saturating_mul).into_iter().collect(),
            (Self::Groups, Op::Conv { groups, .. }) => vec![*groups],
            (Self::Scale, Op::Resize { size, align_corners, .. }) => {
                let (input, corner) = (dims(node.inputs[0]), usize::from(*align_corners));
                let scale = |axis: usize| {
                    let (from, to) = (input[axis + 1].saturating_sub(corner), size[axis].saturating_sub(corner));
                    if from > 0 && to.is_multiple_of(from) { to / from } else { 0 }
                };
                vec![if scale(0) == scale(1) { scale(0) } else { 0 }]
            }
            (
                Self::AxisFromEnd,
                Op::ArgReduce { axis, .. } | Op::CumSum { axis, .. } | Op::Reverse { axis } | Op::Gather { axis, .. },
            ) => vec![graph.rank(node.inputs[0]) - 1 - axis],
            (Self::IndexRank, Op::Gather { .. } | Op::GatherNd) => vec![graph.rank(node.inputs[1])],
            (Self::IndexRank, Op::OneHot { .. }) => vec![graph.rank(node.inputs[0])],
            (Self::BatchDims, Op::Gather { batch_dims, .. }) => vec![*batch_dims],
            (Self::BroadcastInputs, op) if op.is_elementwise() => {
                let result = graph.shape(node.outputs[0]);
                vec![node.inputs.iter().filter(|&&x| graph.rank(x) > 0 && graph.shape(x) != result).count()]
            }
            (Self::BroadcastInputs, Op::MatMul { .. }) => {
                let batch = |value: Value| &graph.shape(value)[..graph.rank(value) - 2];
                vec![node.inputs.iter().filter(|&&x| batch(x) != batch(node.outputs[0])).count()]
            }
            (Self::SlopeAxes, Op::Binary(Binary::PRelu, _)) => {
                vec![dims(node.inputs[1]).iter().rev().skip(1).filter(|&&size| size > 1).count()]
            }
            (Self::Version, _) => vec![version_of(graph, node).unsigned_abs() as usize],
            (Self::Inputs, _) => vec![node.inputs.len()],
            (Self::RepeatedInputs, _) => vec![node.inputs.iter().duplicates().count()],
            (Self::ReversedAxes, Op::Slice(spans)) => {
                vec![spans.iter().filter(|span| matches!(span, Span::Part { step: ..0, .. })).count()]
            }
            (Self::SymmetricAxes, Op::Pad { amounts, mode: PadMode::Symmetric }) => {
                vec![amounts.iter().filter(|amount| **amount != [0, 0]).count()]
            }
            _ => Vec::new(),
        }
    }

    fn phrase(self) -> &'static str {
        match self {
            Self::Rank => "the rank",
            Self::Dimension => "each dimension",
            Self::Batch => "the batch",
            Self::Channels => "the number of channels",
            Self::Stride => "the stride",
            Self::Dilation => "the dilation",
            Self::Padding => "the padding",
            Self::KernelSide => "each side of the kernel",
            Self::KernelArea => "the kernel's area",
            Self::Groups => "the number of groups",
            Self::Scale => "the whole-number scale of both axes",
            Self::AxisFromEnd => "the axis, counted from the last,",
            Self::IndexRank => "the rank of the indices",
            Self::BatchDims => "the number of batch dimensions",
            Self::Version => "the operator's version",
            Self::Inputs => "the number of inputs",
            Self::BroadcastInputs => "the number of inputs that are broadcast",
            Self::RepeatedInputs => "the number of repeated inputs",
            Self::SlopeAxes => "the number of axes but the last along which the slope varies",
            Self::ReversedAxes => "the number of axes read backward",
            Self::SymmetricAxes => "the number of axes padded symmetrically",
        }
    }
}

/// The node's tensors that exist only at run time.
pub(super) fn computed<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Value> + 'a {
    node.inputs.iter().filter(|&&input| !is_constant(graph, input)).chain(&node.outputs).copied()
}
