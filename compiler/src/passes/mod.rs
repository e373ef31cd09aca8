//! Transformations that keep a model's results, up to rounding.
//!
//! Nodes on quantized values are exact integer arithmetic: apart from dropping what does nothing, no pass changes them.

mod activations;
mod affine;
mod arithmetic;
mod attention;
mod control;
mod cse;
mod fold;
mod freeze;
mod fuse;
mod interface;
mod layer;
mod layers;
mod layout;
mod matching;
mod movement;
mod narrow;
mod normalization;
mod shuffle;

pub(crate) use interface::expose_channels_last;

use crate::{
    Device, Result,
    ir::{Builder, Graph, Module, Node, Rewrite},
};

/// What all devices share, in order. Every rewrite also drops dead code, and folds shapes and small constants.
pub(crate) const PASSES: &[Pass] = &[
    module("freeze", freeze::freeze_read_only_variables),
    module("inline", control::inline_small).after(&["freeze"]),
    graph("forward-variables", freeze::forward_variables).after(&["inline"]),
    rules("simplify", SIMPLIFY),
    graph("cse", cse::merge_common_subexpressions),
    rules("layers", &[layers::recognise]).after(&["freeze"]).before(&["fold"]),
    graph("fold", fold::fold_constants),
    graph("layout", layout::assign_layouts).after(&["cse"]),
    rules("simplify-layouts", &[shuffle::merge, layers::recognise, movement::simplify, arithmetic::simplify])
        .after(&["layout"]),
    graph("cse-layouts", cse::merge_common_subexpressions),
    rules("composites", &[activations::recognise, normalization::recognise, attention::simplify])
        .after(&["simplify", "cse"])
        .before(&["fold-batch-norm", "fuse"]),
    graph("fold-layouts", fold::fold_constants).after(&["layout"]),
    rules("fold-batch-norm", &[affine::fold]).after(&["freeze", "layout", "fold-layouts"]),
    rules("fuse", &[fuse::padding, fuse::activation, shuffle::merge, movement::simplify]).after(&["fold-batch-norm"]),
    graph("narrow", narrow::narrow_int64),
];

const SIMPLIFY: &[Rule] = &[movement::simplify, arithmetic::simplify];

pub(crate) fn optimise(module: Module) -> Result<Module> {
    PASSES.iter().try_fold(module, |module, pass| pass.run(module))
}

/// The changes that depend on the device.
pub(crate) fn specialise(mut module: Module, device: &Device) -> Result<Module> {
    if device.narrow_io {
        module = interface::narrow_io(module)?.map_all_graphs(narrow::narrow_int64)?;
    }
    Ok(module)
}

type Rule = fn(&mut Builder, &Node) -> Rewrite;

pub(crate) struct Pass {
    pub name: &'static str,
    action: Action,
    /// Ordering constraints, which a test checks.
    after: &'static [&'static str],
    before: &'static [&'static str],
}

enum Action {
    Module(fn(Module) -> Result<Module>),
    Graph(fn(Graph) -> Result<Graph>),
    /// The first rule that matches a node rewrites it.
    Rules(&'static [Rule]),
}

const fn module(name: &'static str, run: fn(Module) -> Result<Module>) -> Pass {
    Pass { name, action: Action::Module(run), after: &[], before: &[] }
}

const fn graph(name: &'static str, run: fn(Graph) -> Result<Graph>) -> Pass {
    Pass { name, action: Action::Graph(run), after: &[], before: &[] }
}

const fn rules(name: &'static str, rules: &'static [Rule]) -> Pass {
    Pass { name, action: Action::Rules(rules), after: &[], before: &[] }
}

impl Pass {
    const fn after(self, after: &'static [&'static str]) -> Self {
        Self { after, ..self }
    }

    const fn before(self, before: &'static [&'static str]) -> Self {
        Self { before, ..self }
    }

    pub fn run(&self, module: Module) -> Result<Module> {
        let module = match self.action {
            Action::Module(run) => run(module),
            Action::Graph(run) => module.map_all_graphs(run),
            Action::Rules(rules) => {
                module.rewrite(|b, node| rules.iter().find_map(|rule| rule(b, node).transpose()).transpose())
            }
        }?;
        if cfg!(debug_assertions) {
            module.verify().map_err(|error| error.within(format_args!("after the pass {:?}", self.name)))?;
        }
        Ok(module)
    }
}
