//! Rewrites a module until each node is one operator that the stock runtime runs, or refuses by name.
//!
//! A rule takes one step, and may leave work for other rules: the graph is rewritten again until none applies. Where
//! several forms are legal, the rules choose one that XNNPACK takes, since leaving it costs a copy and its threads.

mod elementwise;
mod integers;
mod kernels;
mod layers;
mod movement;
mod ranks;
mod retype;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use rustc_hash::FxHashSet;

pub(crate) use self::kernels::has_kernel;
use crate::{
    Device, Result,
    error::refuse,
    import::Unsupported,
    interpret,
    ir::{Builder, Graph, Module, Node, Op, Rewrite, Type, Value},
    request::{Mode, RuntimeVersion},
    tflite::{self, Builtin, oldest_runtime, operator_name},
};

/// Far more than the longest chain of rules.
const MAX_ROUNDS: usize = 32;

/// The most elements in a constant that a rule makes from nothing.
const MAX_FILLED: usize = 1 << 24;

const RULES: &[fn(&mut Builder, &Node, Target) -> Rewrite] = &[
    movement::drop_trivial,
    layers::legalize,
    ranks::legalize,
    movement::legalize,
    elementwise::legalize,
    integers::legalize,
    retype::legalize,
];

#[derive(Clone, Copy, Default)]
struct Target {
    /// The oldest one to support.
    runtime: Option<RuntimeVersion>,
    keeps_trained_ranges: bool,
}

impl Target {
    fn has(self, builtin: Builtin, version: i32) -> bool {
        self.runtime.zip(builtin.since(version)).is_none_or(|(runtime, release)| runtime >= release)
    }

    fn leaves_alone(self, op: &Op) -> bool {
        match op {
            Op::FakeQuant { quant, .. } => self.keeps_trained_ranges && quant.scales.len() == 1,
            _ => matches!(op, Op::Constant(_)),
        }
    }
}

/// A legal module stays as it is.
pub(crate) fn legalize(module: Module, device: &Device) -> Result<Module> {
    legalize_for(module, Target { runtime: tflite::runtime_of(device), keeps_trained_ranges: false })
}

/// Leaves the fake quantization from which an integer build takes its scales.
pub(crate) fn legalize_before_quantizing(module: Module, device: &Device) -> Result<Module> {
    let keeps_trained_ranges =
        device.quantization.as_ref().is_some_and(|it| matches!(it.mode, Mode::Int8 | Mode::Int16x8));
    legalize_for(module, Target { runtime: tflite::runtime_of(device), keeps_trained_ranges })
}

fn legalize_for(module: Module, target: Target) -> Result<Module> {
    let module = module.map_all_graphs(|graph| settle(graph, target))?.map_graphs(|graph| own_outputs(graph, false))?;
    check(&module, target).map(|()| module)
}

fn settle(mut graph: Graph, target: Target) -> Result<Graph> {
    for _ in 0..MAX_ROUNDS {
        let mut changed = false;
        graph = graph.rewrite(|b, node| {
            if target.leaves_alone(&node.op) || matches!(node.op, Op::Opaque(_)) {
                return Ok(None);
            }
            let results = RULES.iter().find_map(|rule| rule(b, node, target).transpose()).transpose()?;
            changed |= results.is_some();
            Ok(results)
        })?;
        if !changed {
            return Ok(graph);
        }
    }
    refuse!(UnsupportedOps, "the graph did not settle into TFLite operators; please report this")
}

/// Gives each output a tensor of its own, which the runtime is free to name, resize and swap. A loop's body may hand
/// on a value in its place.
fn own_outputs(graph: Graph, is_loop: bool) -> Result<Graph> {
    let has_bodies = graph.nodes().any(|node| node.op.bodies().next().is_some());
    let graph = if has_bodies { graph.rewrite(own_outputs_in_bodies)? } else { graph };
    let mut seen = FxHashSet::default();
    let is_shared = |(at, &output): (usize, &Value)| {
        let stays = is_loop && graph.inputs().get(at) == Some(&output);
        !stays && graph.as_constant(output).is_none() && (graph.producer(output).is_none() || !seen.insert(output))
    };
    let shared: Vec<bool> = graph.outputs().iter().enumerate().map(is_shared).collect();
    if !shared.contains(&true) {
        return Ok(graph);
    }
    let mut b = Builder::new();
    let inputs = graph.inputs().iter().map(|&input| b.input(graph.ty(input).clone())).collect::<Result<Vec<_>>>()?;
    let mut outputs = b.inline(&graph, &inputs)?;
    b.set_name("output");
    for (output, _) in outputs.iter_mut().zip(shared).filter(|(_, is_shared)| *is_shared) {
        *output = copy(&mut b, *output)?;
    }
    Ok(b.finish(&outputs))
}

fn own_outputs_in_bodies(b: &mut Builder, node: &Node) -> Rewrite {
    let owning = |body: &Arc<Graph>, is_loop| own_outputs(Graph::clone(body), is_loop).map(Arc::new);
    let op = match &node.op {
        Op::If { then, otherwise } => Op::If { then: owning(then, false)?, otherwise: owning(otherwise, false)? },
        Op::While { condition, body } => Op::While { condition: owning(condition, false)?, body: owning(body, true)? },
        _ => return Ok(None),
    };
    b.op_many(op, &node.inputs).map(Some)
}

fn copy(b: &mut Builder, x: Value) -> Result<Value> {
    let shape = b.shape(x).clone();
    let sizes = (shape.free_dims() > 1).then(|| b.op(Op::Shape, &[x])).transpose()?;
    b.op(Op::Reshape(shape), &[x].into_iter().chain(sizes).collect::<Vec<_>>())
}

fn check(module: &Module, target: Target) -> Result<()> {
    let mut unsupported = Unsupported::default();
    for graph in module.all_graphs() {
        for node in graph.nodes().filter(|node| !target.leaves_alone(&node.op)) {
            let name = operator_name(graph, node);
            if !has_kernel(graph, node, None) {
                let types: Vec<_> = node.inputs.iter().map(|&input| graph.ty(input).to_string()).collect();
                unsupported.add(format!("{name} (TFLite has no kernel for {})", types.join(", ")), &*node.name);
            } else if let Some(runtime) = target.runtime.filter(|_| !has_kernel(graph, node, target.runtime)) {
                let needed = oldest_runtime(graph, node).map_or("a later one".into(), |it| it.to_string());
                let why = format!("{name} (runtime {runtime} lacks it: set --runtime-version to {needed})");
                unsupported.add(why, &*node.name);
            }
        }
    }
    unsupported.check()
}

/// The same op on other operands, with its result quantized as before.
fn redo(b: &mut Builder, node: &Node, op: Op, inputs: &[Value]) -> Result<Value> {
    match b.ty(node.outputs[0]).element.clone() {
        element if element.quant.is_some() => b.op_as(op, inputs, element),
        _ => b.op(op, inputs),
    }
}

/// An op of one operand. Weights stay constants, however large they are and whether or not they are quantized.
fn applied(b: &mut Builder, op: Op, x: Value, result: Type) -> Result<Value> {
    let Some(data) = b.as_constant(x) else { return b.op(op, &[x]) };
    let mut results = interpret::evaluate(&op, &[data], &[b.ty(x)], &[&result])?;
    b.op_as(Op::Constant(results.remove(0)), &[], result.element)
}

/// The node's operands, with another first one.
fn with_first(node: &Node, first: Value) -> Vec<Value> {
    [&[first], &node.inputs[1..]].concat()
}
