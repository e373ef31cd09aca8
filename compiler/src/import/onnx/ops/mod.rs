//! The rule for each op. Every module here has a table of them.

mod attention;
mod body;
mod contrib;
mod control;
mod detection;
mod elementwise;
mod indexing;
mod normalize;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod sequence;
mod shape;
mod signal;
mod slicing;
mod windows;

use std::{borrow::Cow, sync::LazyLock};

pub(super) use quantized::Quantized;
use rustc_hash::FxHashMap;

use super::{is_standard, node::Node, proto, scope::Item};
use crate::{
    Result,
    ir::{Builder, Value},
};

#[derive(Clone, Copy)]
pub(super) enum Rule {
    One(fn(&mut Builder, &Node) -> Result<Value>),
    /// Its result is made of its first input's elements, so quantized ones keep their meaning.
    Moving(fn(&mut Builder, &Node) -> Result<Value>),
    /// It may leave out results at the end that nothing wants.
    Many(fn(&mut Builder, &Node) -> Result<Vec<Value>>),
    Items(fn(&mut Builder, &Node) -> Result<Vec<Item>>),
}

type Rules = &'static [(&'static str, Rule)];

const TABLES: [Rules; 17] = [
    attention::RULES,
    contrib::RULES,
    control::RULES,
    detection::RULES,
    elementwise::RULES,
    indexing::RULES,
    normalize::RULES,
    quantized::RULES,
    recurrent::RULES,
    reduce::RULES,
    resize::RULES,
    sample::RULES,
    sequence::RULES,
    shape::RULES,
    signal::RULES,
    slicing::RULES,
    windows::RULES,
];

static BY_NAME: LazyLock<FxHashMap<&str, Rule>> = LazyLock::new(|| TABLES.into_iter().flatten().copied().collect());

impl Rule {
    pub fn apply(self, b: &mut Builder, node: &Node) -> Result<Vec<Item>> {
        match self {
            Self::One(rule) => Ok(vec![Item::Tensor(rule(b, node)?)]),
            Self::Moving(rule) => Ok(vec![Item::Tensor(quantized::moved(b, node, rule)?)]),
            Self::Many(rule) => Ok(rule(b, node)?.into_iter().map(Item::Tensor).collect()),
            Self::Items(rule) => rule(b, node),
        }
    }
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    TABLES.into_iter().flatten().map(|&(name, _)| name)
}

/// The op's name, after its domain unless that is the standard one.
pub(super) fn full_name(node: &proto::Node) -> Cow<'_, str> {
    if is_standard(&node.domain) { node.op.as_str().into() } else { format!("{}.{}", node.domain, node.op).into() }
}

pub(super) fn rule(node: &proto::Node) -> Option<Rule> {
    BY_NAME.get(&*full_name(node)).copied()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    #[test]
    fn no_op_has_two_rules() {
        assert_eq!(super::names().duplicates().collect_vec(), [""; 0]);
    }
}
