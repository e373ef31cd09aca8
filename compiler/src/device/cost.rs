//! From work to time. All times are in nanoseconds.

use itertools::Itertools;

use super::{
    Profile,
    profile::{Cache, Processor, Rate},
    work::{Work, is_constant},
};
use crate::ir::{Binary, Compare, Graph, Node, Op, Type, Value};

/// How many coefficients a [`Rate`] has for compute, with the overhead.
pub(crate) const TERMS: usize = 7;

impl Rate {
    pub(crate) fn matches(&self, work: &Work) -> bool {
        let allows = |names: &[String], name: &str| names.is_empty() || names.iter().any(|allowed| allowed == name);
        allows(&self.ops, work.op)
            && allows(&self.types, work.dtype)
            && self.kernel.as_deref().is_none_or(|kernel| Some(kernel) == work.kernel)
    }

    /// What each of [`Self::coefficients`] multiplies.
    pub(crate) fn terms(&self, work: &Work, caches: &[Cache]) -> [f64; TERMS] {
        let padded =
            |count: f64, tile: Option<u32>| tile.map_or(count, |tile| (count / tile as f64).ceil() * tile as f64);
        let results = padded(work.rows, self.tile_rows) * padded(work.columns, self.tile_columns);
        let loops = work.loops_per_result.map_or(work.loops, |each| results * each);
        let spilled = caches.first().map_or(0.0, |cache| (work.computed_bytes() - cache.bytes as f64).max(0.0));
        [1.0, results * work.depth, work.outputs, work.inputs, work.weights, loops, spilled]
    }

    pub(crate) fn coefficients(&self) -> [f64; TERMS] {
        let Self { overhead, per_operation, per_output, per_input, per_weight, per_loop, per_spilled_byte, .. } = *self;
        [overhead, per_operation, per_output, per_input, per_weight, per_loop, per_spilled_byte]
    }

    pub(crate) fn with_coefficients(self, coefficients: [f64; TERMS]) -> Self {
        let [overhead, per_operation, per_output, per_input, per_weight, per_loop, per_spilled_byte] = coefficients;
        Self { overhead, per_operation, per_output, per_input, per_weight, per_loop, per_spilled_byte, ..self }
    }

    pub(crate) fn nanos(&self, work: &Work, caches: &[Cache]) -> f64 {
        let parts = self.terms(work, caches).into_iter().zip(self.coefficients());
        let compute: f64 = parts.skip(1).map(|(term, coefficient)| term * coefficient).sum();
        self.overhead + compute.max(self.per_byte * work.bytes)
    }
}

impl Cache {
    /// The share of reads that miss, when one run goes through `footprint` bytes.
    pub(crate) fn missed_share(self, footprint: f64) -> f64 {
        (1.0 - self.bytes as f64 / footprint.max(1.0)).max(0.0)
    }
}

/// What each byte of an op's weights adds, when one run goes through `footprint` bytes.
pub(crate) fn miss_nanos_per_byte(caches: &[Cache], footprint: f64) -> f64 {
    caches.iter().map(|cache| cache.per_missed_byte * cache.missed_share(footprint)).sum()
}

impl Processor {
    /// The time of an op whose weights are in the first cache.
    pub(crate) fn nanos(&self, work: &Work) -> f64 {
        self.rates.iter().find(|rate| rate.matches(work)).map_or(0.0, |rate| rate.nanos(work, &self.caches))
    }

    pub(super) fn transfer_nanos(&self, ty: &Type) -> f64 {
        self.transfer.map_or(0.0, |transfer| transfer.overhead + transfer.per_byte * ty.nominal_bytes() as f64)
    }
}

/// The time of a graph on the profile's host, without the bodies of control flow, as part of a large model.
pub(crate) fn host_nanos(graph: &Graph, profile: &Profile) -> f64 {
    let Some(host) = profile.processors.first() else { return 0.0 };
    let per_byte = miss_nanos_per_byte(&host.caches, f64::INFINITY);
    Work::of_all(graph).iter().flatten().map(|work| host.nanos(work) + per_byte * work.constant_bytes).sum()
}

/// Names an op by all that decides its time, so that a recorded time can serve in another model.
pub(crate) fn measurement_key(graph: &Graph, node: &Node) -> String {
    let operand =
        |&value: &Value| format!("{}{}", if is_constant(graph, value) { "const " } else { "" }, graph.ty(value));
    let attributes = match &node.op {
        Op::Conv { window, .. } | Op::DepthwiseConv { window, .. } => {
            format!(" {:?}{:?}", window.strides, window.dilations)
        }
        Op::Pool { size, .. } => format!(" {size:?}"),
        Op::MatMul { transpose_a, transpose_b } => format!(" {:?}", [transpose_a, transpose_b]),
        Op::Transpose(axes) | Op::Reduce { axes, .. } => format!(" {axes:?}"),
        _ => String::new(),
    };
    format!(
        "{}{attributes} {} to {}",
        crate::tflite::operator_name(graph, node),
        node.inputs.iter().map(operand).format(" "),
        node.outputs.iter().map(|&output| graph.ty(output)).format(" ")
    )
}

/// How often a loop's body runs, where its condition bounds a counter that steps by a constant.
pub(super) fn trip_count(graph: &Graph, node: &Node) -> Option<f64> {
    let Op::While { condition, body } = &node.op else { return None };
    let position = |inner: &Graph, value: Value| inner.inputs().iter().position(|&input| input == value);
    let initial = |index: usize| graph.as_splat(*node.inputs.get(index)?);
    let constant = |inner: &Graph, value: Value| {
        let is_invariant = |&index: &usize| body.outputs().get(index) == body.inputs().get(index);
        inner.as_splat(value).or_else(|| initial(position(inner, value).filter(is_invariant)?))
    };
    let trips = |test: &Node| {
        let (counter, limit) = match test.op {
            Op::Compare(Compare::Less) => (test.inputs[0], test.inputs[1]),
            Op::Compare(Compare::Greater) => (test.inputs[1], test.inputs[0]),
            _ => return None,
        };
        let index = position(condition, counter)?;
        let next = body.producer(*body.outputs().get(index)?).filter(|next| next.op == Op::binary(Binary::Add))?;
        let step = next.inputs.iter().find_map(|&operand| constant(body, operand)).filter(|&step| step > 0.0)?;
        Some(((constant(condition, limit)? - initial(index)?) / step).ceil().clamp(0.0, 1e9))
    };
    condition.nodes().filter_map(trips).min_by(f64::total_cmp)
}
