//! Decides the element type of every value and operand, under the constraints of the runtime's kernels.

use itertools::Itertools;

use super::{
    grid::{covering, grid, keeping_steps, limits, parameters, span_of},
    histogram::Span,
    ranges::Ranges,
};
use crate::{
    Result,
    error::error,
    ir::{Binary, DType, Element, Graph, Interpolation, Node, NodeId, Op, Pool, Reduce, Unary, Value},
};

/// The delegates' kernels rescale by less than 256.
const MAX_RESCALE: f32 = 64.0;

/// How a kernel ties its result's grid to its operands'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Picks elements of its first operand, and keeps its grid.
    Picks,
    /// Averages elements of its first operand, and keeps its grid.
    Blends,
    /// Picks from several operands, which must all have the result's grid.
    Joins,
    /// The result has a grid of its own.
    Computes,
}

pub(super) fn role(node: &Node) -> Role {
    match node.op {
        Op::Pad { .. } if node.inputs.len() == 1 => Role::Picks,
        Op::Pool { kind: Pool::Max, .. }
        | Op::Resize { mode: Interpolation::Nearest, .. }
        | Op::Reduce { kind: Reduce::Max | Reduce::Min, .. }
        | Op::TopK { .. }
        | Op::SpaceToBatch { .. }
        | Op::BatchToSpace { .. } => Role::Picks,
        Op::Pool { .. } | Op::Resize { .. } => Role::Blends,
        Op::Concat { .. }
        | Op::Pad { .. }
        | Op::Select
        | Op::DynamicUpdateSlice
        | Op::OneHot { .. }
        | Op::Binary(Binary::Min | Binary::Max, _) => Role::Joins,
        _ if node.op.only_moves_data() => Role::Picks,
        _ => Role::Computes,
    }
}

/// The float32 values among these.
pub(super) fn floats<'a>(graph: &'a Graph, values: &'a [Value]) -> impl Iterator<Item = Value> + 'a {
    values.iter().copied().filter(|&value| graph.dtype(value) == DType::F32)
}

pub(super) fn has_floats(graph: &Graph, node: &Node) -> bool {
    floats(graph, &node.inputs).chain(floats(graph, &node.outputs)).next().is_some()
}

/// What the request leaves to the plan: the type in which each node computes, and that of inputs and outputs.
#[derive(Clone)]
pub(super) struct Widths {
    pub nodes: Vec<DType>,
    /// For each node that is wider than the mode: the setting that asks for that.
    pub kept: Vec<Option<&'static str>>,
    pub edges: DType,
}

pub(super) struct Plan {
    values: Vec<Element>,
    operands: Vec<Vec<Element>>,
    pub outputs: Vec<Element>,
}

/// A grid that a reader needs. A producer takes it if no other reader minds, which saves a conversion.
#[derive(Clone, Default)]
struct Demand {
    grid: Option<Element>,
    contested: bool,
}

impl Demand {
    fn add(&mut self, grid: Option<Element>) {
        self.contested |= grid.is_none() || self.grid.is_some() && self.grid != grid;
        self.grid = self.grid.take().or(grid);
    }

    fn agreed(&self) -> Option<Element> {
        self.grid.clone().filter(|_| !self.contested)
    }
}

struct Planner<'a> {
    graph: &'a Graph,
    ranges: &'a Ranges<'a>,
    demands: Vec<Demand>,
    plan: Plan,
}

impl Plan {
    pub fn new(graph: &Graph, ranges: &Ranges, widths: &Widths) -> Result<Self> {
        let values = graph.values().map(|value| graph.ty(value).element.clone()).collect();
        let plan = Self { values, operands: Vec::new(), outputs: Vec::new() };
        let mut planner = Planner { graph, ranges, demands: vec![Demand::default(); graph.value_count()], plan };
        floats(graph, graph.outputs()).for_each(|output| planner.demands[output.index()].add(None));
        graph.node_ids().rev().for_each(|id| planner.demand(&graph[id], widths.nodes[id.index()]));

        for input in floats(graph, graph.inputs()) {
            planner.plan.values[input.index()] = planner.own(input, widths.edges)?;
        }
        for id in graph.node_ids() {
            let operands = planner.decide(&graph[id], widths.nodes[id.index()])?;
            planner.plan.operands.push(operands);
        }
        let outputs = graph.outputs().iter().map(|&output| planner.read_as(output, widths.edges)).try_collect()?;
        Ok(Self { outputs, ..planner.plan })
    }

    pub fn of(&self, value: Value) -> &Element {
        &self.values[value.index()]
    }

    /// A layer's constant weights and bias are left as float32, for `weights` to settle.
    pub fn operands(&self, node: NodeId) -> &[Element] {
        &self.operands[node.index()]
    }
}

impl Planner<'_> {
    fn demand(&mut self, node: &Node, width: DType) {
        let agreed = |result: &Value| self.demands[result.index()].agreed();
        let grid = match (&node.op, role(node)) {
            (Op::Shape, _) => return,
            (Op::FakeQuant { .. } | Op::Quantize, _) => self.trained(node, width),
            (Op::Clamp { .. }, _) | (_, Role::Picks) => {
                node.outputs.iter().map(agreed).all_equal_value().ok().flatten()
            }
            (_, Role::Joins) => self.own(node.outputs[0], width).ok(),
            _ => None,
        };
        floats(self.graph, &node.inputs).for_each(|operand| self.demands[operand.index()].add(grid.clone()));
    }

    /// Sets the results' types, and gives the operands'.
    fn decide(&mut self, node: &Node, width: DType) -> Result<Vec<Element>> {
        let graph = self.graph;
        let mut operands = node.inputs.iter().map(|&input| graph.ty(input).element.clone()).collect_vec();
        let inherits = matches!(role(node), Role::Picks | Role::Blends) || matches!(node.op, Op::Shape | Op::Quantize);
        let read = if super::layer::is_layer(graph, node) { 1 } else { node.inputs.len() };
        let result = floats(graph, &node.outputs).next().filter(|_| !matches!(node.op, Op::Constant(_)));
        let given = match (role(node), result) {
            (Role::Joins, Some(result)) => self.own(result, width).ok().or_else(|| self.joined(node, width)),
            _ if matches!(node.op, Op::Compare(_)) && width != DType::F32 => self.joined(node, width),
            _ => self.trained(node, width).filter(|_| matches!(node.op, Op::FakeQuant { .. })),
        };
        for (operand, &input) in
            operands.iter_mut().zip(&node.inputs).take(read).filter(|(it, _)| it.dtype == DType::F32)
        {
            *operand = match &given {
                Some(given) => given.clone(),
                // Converting after such a node gives the same result as before it, and moves fewer bytes.
                None if inherits && role(node) != Role::Blends && self.plan.of(input).quant.is_some() => {
                    self.plan.of(input).clone()
                }
                None => self.read_as(input, width)?,
            };
        }
        let Some(result) = result else { return Ok(operands) };
        let element = match given.or_else(|| self.trained(node, width)).or_else(|| fixed(&node.op, width)) {
            Some(element) => element,
            None if inherits => operands[0].clone(),
            None => match (self.own(result, width), &node.op) {
                (Err(_), Op::Clamp { .. } | Op::Reduce { kind: Reduce::Mean, .. }) => operands[0].clone(),
                (own, _) => self.within_rescale(node, &operands, own?),
            },
        };
        floats(graph, &node.outputs).for_each(|result| self.plan.values[result.index()] = element.clone());
        Ok(operands)
    }

    /// As it is stored, if that has the right width.
    fn read_as(&self, value: Value, width: DType) -> Result<Element> {
        let stored = self.plan.of(value);
        match self.graph.as_constant(value) {
            _ if self.graph.dtype(value) != DType::F32 || stored.dtype == width => Ok(stored.clone()),
            Some(constant) => Ok(covering(Span::of(&constant.values()), width)),
            None => self.own(value, width),
        }
    }

    /// The grid for a value whose producer can give any.
    fn own(&self, value: Value, width: DType) -> Result<Element> {
        let demand = &self.demands[value.index()];
        let fits = |grid: &Element| grid.dtype == width;
        let own = (width == DType::F32).then(|| width.into()).or_else(|| demand.agreed().filter(fits));
        let own = own.or_else(|| Some(covering(self.ranges.span(value, width)?, width)));
        own.or_else(|| demand.grid.clone().filter(fits)).ok_or_else(|| {
            let place = self.graph.producer(value).map_or("an input".into(), |node| format!("node {:?}", node.name));
            error!(
                InvalidSpec,
                "{width} activations need sample inputs, since {place} has no trained range: \
                 give an .npz with --calibration or quantization.calibration"
            )
        })
    }

    /// One grid that covers every operand.
    fn joined(&self, node: &Node, width: DType) -> Option<Element> {
        let grids: Vec<_> =
            floats(self.graph, &node.inputs).map(|input| self.read_as(input, width)).try_collect().ok()?;
        let widest = grids.iter().map(span_of).fold(Span::default(), Span::join);
        Some(grids.into_iter().find(|grid| span_of(grid) == widest).unwrap_or_else(|| covering(widest, width)))
    }

    /// The grid that the source gives this node's real values.
    fn trained(&self, node: &Node, width: DType) -> Option<Element> {
        let of_type = |value: Value| {
            let element = &self.graph.ty(value).element;
            keeping_steps(parameters(element), limits(element.dtype), width)
        };
        match &node.op {
            _ if width == DType::F32 => None,
            Op::FakeQuant { quant, min, max, .. } if quant.scales.len() == 1 => {
                Some(keeping_steps((quant.scales[0], quant.zero_points[0]), (*min, *max), width))
            }
            Op::Quantize => Some(of_type(node.outputs[0])),
            Op::Dequantize => Some(of_type(node.inputs[0])),
            _ => None,
        }
    }

    /// A result that is all but zero on the samples would ask for a larger multiplier than kernels have.
    fn within_rescale(&self, node: &Node, operands: &[Element], result: Element) -> Element {
        let scale = |at: usize| parameters(&operands[at]).0;
        let step = match node.op {
            _ if result.quant.is_none() => return result,
            Op::Binary(Binary::Add | Binary::Sub, _) => scale(0).max(scale(1)),
            Op::Binary(Binary::Mul, _) | Op::MatMul { .. } => scale(0) * scale(1),
            Op::Clamp { .. } | Op::LeakyRelu { .. } | Op::Reduce { .. } => scale(0),
            _ if super::layer::is_layer(self.graph, node) => {
                let weights = self.graph.as_constant(node.inputs[1]);
                scale(0) * weights.map_or(0.0, |weights| Span::of(&weights.values()).reach()) / 127.0
            }
            _ => 0.0,
        };
        let (own, zero_point) = parameters(&result);
        if own * MAX_RESCALE < step { grid(result.dtype, step / MAX_RESCALE, zero_point) } else { result }
    }
}

/// The grids that kernels insist on.
fn fixed(op: &Op, width: DType) -> Option<Element> {
    Some(match (op, width) {
        (Op::Softmax { .. } | Op::Unary(Unary::Sigmoid), DType::I8) => grid(width, 1.0 / 256.0, -128),
        (Op::Unary(Unary::Tanh), DType::I8) => grid(width, 1.0 / 128.0, 0),
        (Op::LogSoftmax { .. }, DType::I8) => grid(width, 16.0 / 256.0, 127),
        (Op::Softmax { .. } | Op::Unary(Unary::Sigmoid | Unary::Tanh), DType::I16) => grid(width, 1.0 / 32768.0, 0),
        _ => return None,
    })
}
